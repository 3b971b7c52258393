"""The page of `persist view`, in Chromium. Each test is a whole session, because the processes start slowly."""

import re
import shlex
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zmq

from persist import scene
from persist.clients import Producer
from persist.protocol import codec, messages
from tests.support.commands import run_command
from tests.support.live_page import RESULT_TIMEOUT_SECONDS, start_view

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH"),
]

BROWSER_FLAGS = ["--disable-gpu", "--disable-quic"]  # Playwright itself disables background networking
DESKTOP_VIEWPORT = {"width": 1280, "height": 900}
PHONE_VIEWPORT = {"width": 375, "height": 667}
WINDOW_SIZE = 4000
STALE_CLASS = re.compile("stale")
PARTIAL_CLASS = re.compile("partial")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=RESULT_TIMEOUT_SECONDS * 1000)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    """Fails the test if a script raised, or if the browser rejected a style or an SVG attribute."""
    errors = []
    with browser.new_page(viewport=DESKTOP_VIEWPORT) as page:
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: errors.append(message.text))
        yield page
    assert [text for text in errors if not text.startswith("Failed to load resource")] == []


@pytest.fixture
def address_with_markup():
    with tempfile.TemporaryDirectory() as directory:
        yield f"ipc://{directory}/<b>&amp;"


def make_circle_events(start_s=0.0, time_scale=1.0):
    """Returns one window of the moving circle, whose velocity is divided by `time_scale`."""
    return scene.moving_circle(WINDOW_SIZE) * [1, 1, time_scale] + [0, 0, start_s]


def push_events(producer, events, polarity=None):
    producer.push(events, polarity=polarity)
    producer.flush(timeout=30)


def read_estimate(page):
    """Returns the headline's components by name."""
    parts = page.locator("#estimate span").all_inner_texts()
    return {name: float(value) for name, value in map(str.split, parts[:-1])}


def get_centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def wait_for_responses(page, count=3):
    """The page has shown a state that was requested after this call began."""
    for _ in range(count):
        with page.expect_response(re.compile("/state")):
            pass


def test_service_session(page, serve, start_command, address_with_markup, working_directory):
    service = serve(backend="cpu", address=address_with_markup, drain=0, grace=0)
    address = service.address
    options = ("--window", WINDOW_SIZE, "--vx=0:400:50", "--vy=-200:0:25", "--deadline", 0.2)
    view = start_view(start_command, "--address", address, *options)
    status = page.locator("#status")
    estimate = page.locator("#estimate span")
    headline = page.locator("#headline")
    notices = page.locator("#notices")
    options = page.locator("#stream option")

    # Without the token there is no data.
    page.goto(view.url.partition("?")[0])
    expect(status).to_have_text("no access")
    assert "ipc://" not in page.content()

    # An idle page says how to send events, and shows the address as text.
    page.goto(view.url)
    expect(status).to_have_text("waiting for events")
    expect(page.locator("#source")).to_have_text(address)
    file_command, consumer_command, push_command = page.locator("#instructions code").all_inner_texts()
    assert file_command == "persist view FILE"

    with Producer(address, sensor=scene.SENSOR) as first, Producer(address, sensor=(320, 240)) as second:
        push_events(first, make_circle_events())
        expect(estimate).to_have_text(["vx 300.0", "vy -150.0", re.compile(r"^± \d+\.\d px/s$")])
        expect(page.locator("#instructions")).to_be_hidden()
        expect(notices).to_contain_text("persist push waits")

        # The score map has axes, and its ring lies at the winner's ticks.
        expect(page.locator("#scores .x-axis")).to_contain_text("vx (px/s)")
        expect(page.locator("#scores .y-axis")).to_contain_text("vy (px/s)")
        tick_x, _ = get_centre(page.locator("#scores .x-axis").get_by_text("300", exact=True))
        _, tick_y = get_centre(page.locator("#scores .y-axis").get_by_text("-150", exact=True))
        assert get_centre(page.locator("#scores .winner")) == pytest.approx((tick_x, tick_y), abs=2)

        # A partial window is shown apart from the last full estimate.
        push_events(first, make_circle_events(start_s=1, time_scale=3)[:3000])
        expect(page.locator("#newer")).to_contain_text(re.compile(r"partial window 1.*vx 100\.0 · vy -50\.0"))
        assert read_estimate(page) == {"vx": 300, "vy": -150}
        expect(headline).not_to_have_class(PARTIAL_CLASS)
        expect(page.locator("#raw-caption")).to_contain_text("window 0")
        expect(page.locator("#history .partial-point")).to_have_count(2)

        # A second stream is listed, but is displayed only once it is chosen. A reload keeps the choice.
        push_events(second, make_circle_events(time_scale=2))
        view.wait_for_stream(lambda stream: stream["headline"], f"stream_id={second.id}")
        wait_for_responses(page)
        expect(options).to_contain_text(["automatic", "producer 1 · 240x180", "producer 2 · 320x240"])
        assert read_estimate(page) == {"vx": 300, "vy": -150}
        page.locator("#stream").select_option(second.id)
        expect(estimate.first).to_have_text("vx 150.0")
        page.reload()
        expect(estimate.first).to_have_text("vx 150.0")
        expect(page.locator("#stream")).to_have_value(second.id)
        expect(page.locator("#sharp canvas")).to_have_attribute("width", "320")
        expect(status).to_have_text("idle")

    # A finished producer has ended, and its result is stale.
    expect(status).to_have_text("ended")
    expect(headline).to_have_class(STALE_CLASS)
    expect(page.locator("#estimate-details")).to_contain_text("s ago")
    expect(options.nth(1)).to_have_text("producer 1 · 240x180 · ended")
    page.locator("#stream").select_option("")

    # Events beyond any sensor are a notice, and the same stream's next window is scored.
    with Producer(address) as producer:
        push_events(producer, make_circle_events() * [1e6, 1, 1])
        expect(notices).to_contain_text(re.compile("producer 3 were not scored.*beyond any sensor"))
        push_events(producer, make_circle_events(start_s=1, time_scale=3))
        expect(estimate.first).to_have_text("vx 100.0")

    # The page outlives the service, and resumes with the next one.
    service.stop()
    expect(status).to_have_text("service stopped")
    expect(notices).to_contain_text("resumes when it starts again")
    expect(estimate.first).to_have_text("vx 100.0")
    service.start()
    expect(status).to_have_text("ended")

    # The instructions work as printed.
    np.save("FILE.npy", make_circle_events())
    assert start_command(*shlex.split(consumer_command)[1:]).stdout.readline()
    pushed = run_command(*shlex.split(push_command.replace("FILE", "FILE.npy"))[1:])
    assert pushed.returncode == 0, pushed.stderr
    expect(estimate.first).to_have_text("vx 300.0")
    expect(notices).not_to_contain_text("No consumer")

    view.process.send_signal(signal.SIGINT)
    assert view.process.wait(20) == 0
    expect(status).to_have_text("no connection")
    expect(headline).to_have_class(STALE_CLASS)


def test_lossy_service_session(page, serve, start_command, address_with_markup):
    """Missing polarity, a large sensor that is not stated, and a sender on --pull."""
    address = serve(backend="cpu", lossy=True, grace=0, pull=address_with_markup).address
    view = start_view(start_command, "--address", address, "--polarity")
    page.goto(view.url)
    with Producer(address) as producer:
        push_events(producer, make_circle_events())
        expect(page.locator("#notices")).to_contain_text("these events have no polarity")
    expect(page.locator("#notices")).to_contain_text("--lossy service discards them")

    # Circles all over a large sensor, at (2400, -1200) px/s. Under a window of them gives only a partial result.
    rng = np.random.default_rng(0)
    events = scene.moving_circle(40_000) / [1, 1, 8]
    events[:, :2] += rng.integers(0, [5, 4], (len(events), 2)) * [260, 180]
    events[:2, :2] = 1279, 719
    with Producer(address) as producer:
        push_events(producer, events, np.ones(len(events), np.int8))
        expect(page.locator("#estimate-details")).to_contain_text(
            re.compile(r"partial window 0: (39|40),\d+")
        )
    expect(page.locator("#headline")).to_have_class(PARTIAL_CLASS)
    expect(page.locator("#stream-details")).to_contain_text("producer 2 · 1280x720")
    expect(page.locator("#estimate span").first).to_have_text(re.compile(r"^vx \d{4}\.\d$"))
    assert read_estimate(page) == pytest.approx({"vx": 2400, "vy": -1200}, abs=120)

    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.linger = 0
        socket.connect(address_with_markup)
        header = messages.Particles(producer="left-camera", first=0, dtype="float64")
        socket.send(codec.Encoder().encode(header, make_circle_events().tobytes()))
        expect(page.locator("#stream-details")).to_contain_text("left-camera · id left-camera.")


def test_file_session_with_rotation(page, start_command, working_directory):
    rng = np.random.default_rng(0)
    events = scene.rotating_camera(0.2)
    window_size = len(events) // 4
    noise = rng.integers(0, [*scene.SENSOR, 1], (window_size, 3)).astype(float)
    noise[:, 2] = np.linspace(0.2, 0.25, window_size)
    file_name = "<img src=x>&amp;.npy"
    np.save(file_name, np.concatenate([events[: 4 * window_size], noise]))
    Path("calibration.txt").write_text(" ".join(map(str, [*scene.get_intrinsics(), 0, 0, 0, 0, 0])))
    options = ("--model", "rotation", "--calibration", "calibration.txt", "--window", window_size)
    view = start_view(start_command, file_name, "--sensor", "240x180", *options)
    page.goto(view.url)

    # The last window is noise, so it has a reason in place of an estimate.
    expect(page.locator("#status")).to_have_text("ended")
    expect(page.locator("#newer")).to_contain_text(re.compile(r"window 4.*no estimate: \w+"))
    expect(page.locator("#estimate-details")).to_contain_text("window 3")
    expected = dict(zip(("wx", "wy", "wz"), scene.ANGULAR_VELOCITY_RAD_S, strict=True))
    assert read_estimate(page) == pytest.approx(expected, abs=0.1)
    expect(page.locator("#estimate span").last).to_have_text(re.compile(r"^± 0\.\d{3} rad/s$"))
    expect(page.locator("#sharp-caption")).to_contain_text("no estimate")
    expect(page.locator("#scores .x-axis")).to_contain_text("wx (rad/s)")
    expect(page.locator("#scores .winner")).to_have_count(0)
    expect(page.locator("#legend span")).to_have_text(["wx", "wy", "wz"])
    assert page.locator("#history .series-2 .points").get_attribute("d").count("M") == 4
    assert page.locator("#history .series-2 .band").bounding_box()["height"] > 0
    assert page.locator("#history .no-estimate").get_attribute("d").count("M") == 1

    expect(page.locator("#stream-details")).to_contain_text(f"{file_name} · 240x180")
    assert page.locator("img").count() == 0

    frame = page.locator("#sharp .frame")
    for viewport in (DESKTOP_VIEWPORT, PHONE_VIEWPORT):
        page.set_viewport_size(viewport)
        normal_box = frame.bounding_box()
        page.locator("#sharp").get_by_role("button", name="Enlarge").click()
        assert frame.bounding_box()["width"] > 2 * normal_box["width"]
        assert frame.bounding_box()["height"] > 2 * normal_box["height"]
        page.keyboard.press("Escape")
        expect(page.locator("#pictures > figure")).to_have_count(3)

    page.locator("details").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > PHONE_VIEWPORT["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    for selector in ("#status", "#estimate"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
