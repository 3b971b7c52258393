"""A live stream's first window, and the errors of one stream among several."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from persist import Closed, InputError, scene
from persist.clients import Block
from persist.motion.live import LiveListener, LiveTracker
from persist.motion.tracker import MotionSettings, SearchCache, StreamTracker
from tests.support.motion import load_recording, make_random_events


class RecordingListener(LiveListener):
    def __init__(self):
        super().__init__(lambda text: None)
        self.errors = []

    def handle_stream_error(self, producer, error):
        self.errors.append((producer, str(error)))


def make_block(producer, events, sensor=scene.SENSOR):
    return Block(events[:, np.newaxis], 0, "", None, producer, None, sensor, "s")


def track_blocks(blocks, listener):
    """Returns the results of a service that sends `blocks`, and then shuts down."""
    remaining_blocks = list(blocks)

    def receive(timeout):
        if not remaining_blocks:
            raise Closed("the service has shut down")
        return remaining_blocks.pop(0)

    consumer = SimpleNamespace(silence=0, receive=receive)
    results = []
    with (
        closing(SearchCache(MotionSettings(backend="cpu"))) as searches,
        closing(LiveTracker(consumer, searches, 3600, listener)) as tracker,
    ):
        while not tracker.is_closed:
            results += tracker.poll()
        return [*results, *tracker.finish()]


def create_unsized_tracker():
    return StreamTracker(SearchCache(MotionSettings(backend="cpu")), None, "us", lambda text: None)


@pytest.mark.parametrize("batch_size", [777, 19_999, 20_000, 500_000])
@pytest.mark.parametrize(("sensor", "expected_size"), [((240, 180), 20_000), ((1280, 720), 230_400)])
def test_first_window_is_sized_for_inferred_sensor(rng, sensor, expected_size, batch_size):
    events = make_random_events(rng, 2 * expected_size, sensor)
    events["t"] = np.arange(len(events))
    tracker = create_unsized_tracker()
    batches = np.split(events, range(batch_size, len(events), batch_size))
    windows = [window for batch in batches for window in tracker.add_events(batch)]
    assert tracker.sensor == sensor
    assert [len(window.events) for window in windows] == [expected_size] * 2
    assert np.array_equal(np.concatenate([window.events for window in windows]), events)


def test_short_recording_of_large_sensor_has_no_full_window(recordings):
    pytest.importorskip("eventcv")
    tracker = create_unsized_tracker()
    assert list(tracker.add_events(load_recording(recordings, "street_evt3.raw"))) == []
    assert tracker.sensor == (1280, 720)


@pytest.mark.parametrize(
    ("scale", "sensor", "expected_message"),
    [
        ([1e6, 1, 1], None, "beyond any sensor"),
        ([1, 1, 1e-35], scene.SENSOR, "fits no speed"),
        ([1, 1, 1], (5000, 5000), "4096"),
    ],
)
def test_stream_error_reaches_listener_and_later_windows_are_scored(scale, sensor, expected_message):
    events = scene.moving_circle(20_000)
    blocks = [
        make_block("faulty", events * scale, sensor),
        make_block("other", events),
        make_block("faulty", events + np.array([0, 0, 1e-4])),
    ]
    listener = RecordingListener()
    results = track_blocks(blocks, listener)
    [(producer, message)] = listener.errors
    assert producer == "faulty"
    assert expected_message in message
    assert [result.producer for result in results] == ["other", "faulty"]
    for result in results:
        assert len(result.motion.window.events) == len(events)
        assert result.motion.velocity == pytest.approx(scene.VELOCITY_PX_S, abs=5)
    with pytest.raises(InputError, match=expected_message):
        track_blocks(blocks, LiveListener(lambda text: None))
