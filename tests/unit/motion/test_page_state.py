"""The live page's model, on an injected clock."""

import base64
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from persist import scene
from persist.limits import MAX_PRODUCERS
from persist.motion.display.encoding import MAX_SCORE_MAP_SIDE, encode_pictures
from persist.motion.display.page_state import MAX_ENDED_STREAMS, PageState, StateRequest
from persist.motion.display.stream_state import ERROR_NOTICE_SECONDS, IDLE_SECONDS
from persist.motion.search import Candidates, Search
from persist.motion.warps.models import TRANSLATION
from persist.motion.windows import Windows

FIRST_ID = "a" * 16
SECOND_ID = "b" * 16


@pytest.fixture(scope="module")
def motion():
    """A full window's result, with its images."""
    [window] = Windows("s", count=4000).add(scene.moving_circle(4000))
    with Search(Candidates(), scene.SENSOR, "cpu") as search:
        return search.find(window, images=True)


@pytest.fixture
def clock():
    return SimpleNamespace(now=100.0)


@pytest.fixture
def page(clock):
    return PageState("source", TRANSLATION, clock=lambda: clock.now)


def get_stream(page, stream_id=""):
    return json.loads(json.dumps(page.encode_state(StateRequest(stream_id)), allow_nan=False))["stream"]


def list_field(page, name):
    return [stream[name] for stream in page.encode_state(StateRequest())["streams"]]


def replace_window(motion, **changes):
    return replace(motion, window=replace(motion.window, **changes))


def test_headline_is_last_full_estimate(page, motion):
    page.open_stream(FIRST_ID)
    page.add_motion(FIRST_ID, replace_window(motion, partial=True))
    assert get_stream(page)["headline"]["partial"]

    page.add_motion(FIRST_ID, motion)
    page.add_motion(FIRST_ID, replace_window(motion, index=1, partial=True))
    stream = get_stream(page)
    assert (stream["headline"]["window"], stream["headline"]["stale"]) == (0, False)
    assert (stream["newer"]["window"], stream["newer"]["partial"]) == (1, True)

    page.add_motion(FIRST_ID, replace(replace_window(motion, index=1), estimate=None, reason="noise"))
    stream = get_stream(page)
    assert (stream["headline"]["window"], stream["headline"]["stale"]) == (0, True)
    assert stream["newer"]["reason"] == "noise"


def test_history_continues_after_clock_restart_and_omits_infinite_times(page, motion):
    page.open_stream(FIRST_ID)
    for segment, start, span_s in ((0, 50, 2), (0, 52, 2), (0, 54, np.inf), (1, 7, 2)):
        page.add_motion(FIRST_ID, replace_window(motion, segment=segment, start=start, span_s=span_s))
        times = [point[0] for point in get_stream(page)["history"]["full"]]
    assert times == [1, 3, 5]


def test_stream_ends_only_if_status_was_requested_after_its_last_event(page, clock):
    page.record_events(FIRST_ID, 1)
    page.update_connections({}, requested_at=clock.now - 1)
    assert list_field(page, "activity") == ["live"]
    clock.now += IDLE_SECONDS
    page.update_connections({FIRST_ID: True}, clock.now)
    assert list_field(page, "activity") == ["idle"]
    page.update_connections({FIRST_ID: False}, clock.now)
    assert list_field(page, "activity") == ["disconnected"]
    page.update_connections({}, clock.now)
    assert list_field(page, "activity") == ["ended"]


def test_pull_sender_has_its_name_and_ends_when_it_starts_again(page, clock):
    for stream_id in (FIRST_ID, "cam.left.0123456789ab", "own-id", "cam.left.ba9876543210"):
        page.record_events(stream_id, 1)
    page.update_connections({FIRST_ID: True}, clock.now + 1)
    assert list_field(page, "name") == ["producer 1", "cam.left", "own-id", "cam.left (2)"]
    assert list_field(page, "activity") == ["live", "ended", "ended", "live"]


@pytest.mark.parametrize("first_connection", [{}, {FIRST_ID: False}], ids=["ended", "disconnected"])
def test_automatic_stream_changes_only_when_it_closes(page, clock, first_connection):
    for stream_id in (FIRST_ID, SECOND_ID) * 2:
        clock.now += 10
        page.record_events(stream_id, 1)
        assert get_stream(page)["id"] == FIRST_ID
    page.update_connections(first_connection | {SECOND_ID: True}, clock.now)
    assert get_stream(page)["id"] == SECOND_ID
    assert get_stream(page, FIRST_ID)["id"] == FIRST_ID


def test_eviction_keeps_open_and_displayed_streams(page, clock):
    page.record_events(FIRST_ID, 1)
    page.record_events(SECOND_ID, 1)
    for index in range(3 * MAX_ENDED_STREAMS):
        clock.now += 1
        page.update_connections({FIRST_ID: True}, clock.now)
        assert get_stream(page, SECOND_ID)["name"] == "producer 2"
        page.record_events(f"{index:016x}", 1)
    assert list_field(page, "id")[:2] == [FIRST_ID, SECOND_ID]
    assert list_field(page, "activity").count("ended") == MAX_ENDED_STREAMS
    for index in range(2 * MAX_PRODUCERS):
        page.record_events(f"open-{index}", 1)
    assert len(list_field(page, "id")) == MAX_PRODUCERS


def test_error_notice_outlasts_next_result_and_expires(page, clock, motion):
    assert page.record_error(FIRST_ID, "first")
    assert not page.record_error(FIRST_ID, "second")
    page.add_motion(FIRST_ID, motion)
    assert list_field(page, "error") == ["second"]
    clock.now += ERROR_NOTICE_SECONDS
    assert list_field(page, "error") == [None]


def test_only_requested_stream_is_rendered_once(page, clock, motion):
    rendered_indices = []

    def render(result):
        rendered_indices.append(result.window.index)
        return result

    for index, stream_id in enumerate((FIRST_ID, SECOND_ID, SECOND_ID)):
        page.open_stream(stream_id)
        page.add_motion(stream_id, replace_window(motion, index=index))
    for _ in range(2):
        get_stream(page, SECOND_ID)
        clock.now += 1
        page.render_pictures(render)
    assert rendered_indices == [2]
    assert get_stream(page, SECOND_ID)["pictures"]["result"]["window"] == 2


def test_rate_and_gaps_include_skipped_events(page, clock):
    page.record_events(FIRST_ID, 100)
    page.record_events(FIRST_ID, 100, missed_count=800)
    clock.now += 2
    state = page.encode_state(StateRequest())
    assert (state["rate"], state["gaps"], state["missed"]) == (500, 1, 800)


def test_large_bank_keeps_its_peak_in_reduced_score_map(motion):
    scores = np.zeros(100_000)
    scores[54_321] = 1
    coarse = replace(motion.coarse, scores=scores)
    score_map = encode_pictures(replace(motion, score_map=None, coarse=coarse, matrix=54_321))["scores"]
    levels = base64.b64decode(score_map["image"]["levels"])
    peak = levels.index(255)
    assert len(levels) <= MAX_SCORE_MAP_SIDE
    assert score_map["x"]["values"][peak] <= score_map["winner"][0] < score_map["x"]["values"][peak + 1]
