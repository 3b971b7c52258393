"""The documented commands, flags, variables, output keys, exit statuses and metrics."""

import csv
import http.client
import importlib.metadata
import json
import re
import signal
from unittest.mock import ANY

import numpy as np
import pytest

from persist import scene
from persist.clients import Consumer, Producer

from .protocol import GOLDEN, run_mock_service
from .support import (
    BANK,
    PARTICLES,
    TIMEOUT_SECONDS,
    assert_array_identical,
    assert_contains,
    compute_bank_version,
    compute_projections,
    find_http_url,
    wait_until,
)

# An option is FLAG[:CHOICE|CHOICE...][=DEFAULT][@VARIABLE]. The variable's name follows `PERSIST_`.
ADDRESS = "--address@ADDRESS"
CLIENT = f"{ADDRESS} --key@CLIENT_KEY --service-key@SERVICE_KEY"
BACKEND = "--backend:auto|gpu|hybrid|launch|cpu=auto@BACKEND"
DTYPE = "--dtype:float64|float32=float64@DTYPE"
TRANSPORT = "--transport:auto|zmq|shm=auto@TRANSPORT"
TIME_UNIT = "--time-unit:s|ms|us|ns"
COMPUTE = f"--transforms@TRANSFORMS {BACKEND} {DTYPE} --max-sms@MAX_SMS --lease@LEASE --pause@PAUSE"
SERVICE = f"""{COMPUTE} {ADDRESS} --store=256@STORE --grace=10@GRACE --drain=5@DRAIN
    --idle:park|spin=park@IDLE --metrics@METRICS"""
MOTION = f"""{CLIENT} {TIME_UNIT} --backend:auto|gpu|cpu=auto@BACKEND --sensor --window --vx --vy --transforms
    --refine --no-refine --hot-pixels=filter --voting:nearest|bilinear=nearest --polarity --deadline=0.5"""
OPTIONS = {
    "": "--version",
    "demo": f"{BACKEND} {DTYPE}",
    "project": f"{COMPUTE} -o --t0 --columns {TIME_UNIT}",
    "serve": f"""{SERVICE} --lossy@LOSSY --no-lossy --insecure@INSECURE --no-insecure --pull@PULL --pub@PUB
        --key@KEY --allow@ALLOW --log-level:debug|info|warning|error=info@LOG_LEVEL""",
    "push": f"{CLIENT} {TRANSPORT} --t0 --columns {TIME_UNIT} --speed --no-wait --timeout=30 --sensor",
    "subscribe": f"{CLIENT} {TRANSPORT} -o --count --on-lag:block|drop=block --select",
    "status": f"{CLIENT} --json --watch",
    "cluster up": f"{SERVICE} --shards@SHARDS --ray-address@RAY_ADDRESS --keys@KEYS --insecure --lossy",
    "cluster status": f"{CLIENT} --json --watch",
    "cluster down": ADDRESS,
    "motion": f"{MOTION} --columns --json --csv --plot",
    "view": f"{MOTION} --port",
    "bank make": f"--vx --vy -o {TIME_UNIT}",
    "bank set": CLIENT,
    "doctor": f"{DTYPE} --transforms --matrices --json",
    "keygen": "",
}
OPTION_PATTERN = re.compile(r"([\w-]+)(?::([\w|]+))?(?:=([\w.]+))?(?:@(\w+))?")
MOTION_COLUMNS = """window segment start end span_ms events vx vy matrix score rest gain edge partial
    hot_events left_out late stray"""
# Each series is NAME[:LABEL,LABEL...]. The name follows `persist_`.
METRICS = {
    "counter": """particles_accepted_total particles_delivered_total particles_discarded_total
        particles_projected_total gaps_total:cause kernel_launches_total messages_refused_total""",
    "gauge": """live ready consumer_lag_particles:consumer,on_lag undelivered_particles store_used_bytes
        store_capacity_bytes store_full ring_used_particles ring_capacity_particles kernel_parked
        producers:transport consumers:transport bank_matrices service_info:backend,device,dtype,bank_version""",
    "histogram": "delivery_latency_seconds_bucket:le delivery_latency_seconds_sum delivery_latency_seconds_count",
}
PROJECTIONS = compute_projections(BANK, PARTICLES)


def parse_help(text):
    """Map each flag to its entry in the help, on one line."""
    entries = {}
    for entry in re.split(r"\n  (?=-)", text)[1:]:
        declaration = entry.split("  ")[0]
        for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", declaration):
            entries[flag] = " ".join(entry.split())
    return entries


def fetch_http(url, path):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode().strip()
    finally:
        connection.close()


@pytest.mark.parametrize("command", OPTIONS)
def test_options_in_help(workspace, command):
    entries = parse_help(workspace.run_command(f"{command} --help").stdout)
    for option in OPTIONS[command].split():
        flag, choices, default, variable = OPTION_PATTERN.fullmatch(option).groups()
        entry = entries[flag]
        if choices:
            assert set(choices.split("|")) <= set(re.findall(r"\w+", entry.split()[1])), entry
        if default:
            assert re.search(rf"default: {re.escape(default)}(\.0)?[;\]]", entry), entry
        if variable:
            assert re.search(rf"\bPERSIST_{variable}\b", entry), entry


def test_version_and_entry_point(workspace):
    try:
        distribution = importlib.metadata.distribution("persist-gpu")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the distribution persist-gpu is not installed")
    assert workspace.run_command("--version").stdout == f"persist {distribution.version}\n"
    assert "persist" in distribution.entry_points.select(group="console_scripts").names
    extras = {"cu12", "cu13", "cameras", "plots", "metrics", "cluster", "dev"}
    assert extras <= set(distribution.metadata.get_all("Provides-Extra"))


@pytest.mark.parametrize(
    ("command", "exit_status"),
    [
        ("project missing.npy --transforms bank.npy -o out.npy", 1),
        ("project particles.npy --transforms bank.npy -o out.npy --backend gpu", 1),
        ("status", 1),
        ("project particles.npy", 2),
        ("status --unknown-flag", 2),
    ],
)
def test_error_exit_status(workspace, command, exit_status):
    result = workspace.run_command(command, exit_status, PERSIST_ADDRESS=workspace.address)
    assert result.stderr


def test_project_variable_precedence(workspace):
    """The command line overrides a variable, and an empty variable is unset."""
    variables = {"PERSIST_TRANSFORMS": "bank.npy", "PERSIST_BACKEND": "gpu", "PERSIST_DTYPE": ""}
    workspace.run_command("project particles.npy -o out.npy --backend cpu", **variables)
    assert_array_identical(np.load(workspace.directory / "out.npy"), PROJECTIONS)


def test_keygen_never_overwrites(workspace):
    workspace.run_command("keygen lab")
    assert {path.name for path in workspace.directory.glob("lab*")} == {"lab.key", "lab.key_secret"}
    workspace.run_command("keygen lab", exit_status=1)


def test_doctor_json(workspace):
    (line,) = workspace.run_command("doctor --matrices 2 --json").stdout.splitlines()
    expected = {"card": None, "problems": ANY, "timings": ANY, "wrong": [], "advice": ANY}
    assert_contains(json.loads(line), expected)


def test_motion_json_and_csv(workspace):
    np.save(workspace.directory / "events.npy", scene.moving_circle(20_000))
    command = "motion events.npy --sensor 240x180 --vx=0:400:100 --vy=-300:0:150"
    result = json.loads(workspace.run_command(f"{command} --json").stdout)
    expected = {"window": 0, "events": 20_000, "vx": 300, "vy": -150, "matrix": None, "edge": False}
    assert_contains(result, dict.fromkeys(MOTION_COLUMNS.split(), ANY) | expected)
    header, row = csv.reader(workspace.run_command(f"{command} --csv").stdout.splitlines())
    assert header[:18] == MOTION_COLUMNS.split()
    assert [float(value) for value in row[5:8]] == [20_000, 300, -150]


def test_live_commands(workspace):
    """Live `motion`, `view`, `status --watch` and `serve` all exit with 0 at SIGINT."""
    workspace.environment["PERSIST_ADDRESS"] = workspace.address
    service = workspace.start_service()
    motion = workspace.start_command("motion --json --vx 0 --vy 0 --window 2")
    view = workspace.start_command("view --port 0")
    ready_line = view.read_line()
    assert ready_line.startswith("ready at http://127.0.0.1:")
    assert fetch_http(find_http_url(ready_line), "/")[0] == 200

    workspace.run_command("push particles.npy --sensor 240x180 --t0 first --speed 1000")
    expected = {"producer": ANY, "t0": 0.5, "events": 2}
    assert_contains(json.loads(motion.read_line()), dict.fromkeys(MOTION_COLUMNS.split(), ANY) | expected)
    watch = workspace.start_command("status --json --watch")
    expected_report = dict.fromkeys(GOLDEN["report"].fields["status"], ANY) | {"accepted": 2}
    assert_contains(json.loads(watch.read_line()), expected_report)
    for process in motion, view, service:
        assert process.stop_with_signal(signal.SIGINT) == 0
    wait_until(lambda: list(json.loads(watch.read_line())) == ["error"])
    assert watch.stop_with_signal(signal.SIGINT) == 0


def test_subscribe_exit_statuses_and_files(workspace):
    directory = workspace.directory
    service = workspace.start_service()
    counted = workspace.start_subscriber("-o counted.npy --count 2")
    interrupted = workspace.start_subscriber("-o interrupted.npy")
    incomplete = workspace.start_subscriber("-o incomplete.npy --count 3")
    abandoned = workspace.start_subscriber("-o abandoned.npy --count 3")
    drained = workspace.start_subscriber("-o drained.npy")
    workspace.run_command(f"push particles.npy --address {workspace.address}")

    assert counted.wait_for_exit() == 0
    assert interrupted.stop_with_signal(signal.SIGINT) == 0
    assert incomplete.stop_with_signal(signal.SIGTERM) == 128 + signal.SIGTERM
    assert service.stop_with_signal(signal.SIGTERM) == 0
    assert abandoned.wait_for_exit() != 0
    assert drained.wait_for_exit() == 0
    for pattern in "counted", "interrupted", "drained", "incomplete.partial-*", "abandoned.partial-*":
        (path,) = directory.glob(f"{pattern}.npy")
        assert_array_identical(np.load(path), PROJECTIONS)


@pytest.mark.parametrize(
    ("flags", "handshake", "replies", "expected_records"),
    [
        (
            "--select 1:2",
            "consume_range",
            ["block_range"],
            [{"kind": "selection", "transforms": [1]}, {"kind": "particles", "row": 0, "count": 2}],
        ),
        (
            "",
            "consume",
            [
                "block",
                "ended_broken",
                "block_described",
                GOLDEN["block_range"].replace_fields(sequence=5, producer="producer-3"),
            ],
            [
                {"kind": "particles", "row": 0, "count": 2, "producer": "producer-1", "first": 0, "t0": None},
                {"kind": "gap", "row": 2, "producer": "producer-1", "first": 2, "count": None},
                {
                    "t0": 1605537493718345,
                    "bank_version": compute_bank_version(BANK),
                    "time_unit": "us",
                    "sensor": [240, 180],
                },
                {"kind": "file", "name": "out.2.npy", "matrices": 1, "dtype": "float64"},
            ],
        ),
        (
            "--on-lag drop",
            "consume_viewer",
            ["block", GOLDEN["block"].replace_fields(sequence=7, first=7)],
            [{"first": 0}, {"kind": "missed", "row": 2, "count": 5, "producer": "producer-1"}, {"first": 7}],
        ),
    ],
)
def test_subscribe_index_keys(workspace, flags, handshake, replies, expected_records):
    # 0.1.0 exited with 0 after a gap. CHANGELOG.md has the upgrade step.
    exit_status = int(any(record.get("kind") == "gap" for record in expected_records))
    with run_mock_service(workspace.address, [(handshake, ["welcome", *replies, "shutdown"])]):
        command = f"subscribe --address {workspace.address} --transport zmq -o out.npy {flags}"
        workspace.run_command(command, exit_status=exit_status)
    lines = (workspace.directory / "out.index.jsonl").read_text().splitlines()
    for line, expected in zip(lines, expected_records, strict=True):
        assert_contains(json.loads(line), expected)


def test_metrics_and_probes(workspace):
    """The service takes all of its options from variables."""
    parser = pytest.importorskip("prometheus_client.parser")
    service = workspace.start_command(
        "serve",
        PERSIST_TRANSFORMS="bank.npy",
        PERSIST_ADDRESS=workspace.address,
        PERSIST_BACKEND="cpu",
        PERSIST_STORE="3",
        PERSIST_LOSSY="0",
        PERSIST_DRAIN="300",
        PERSIST_METRICS="0",
    )
    url = find_http_url(service.read_line())
    assert fetch_http(url, "/live") == fetch_http(url, "/ready") == (200, "serving")
    options = {"transport": "zmq", "connect_timeout": TIMEOUT_SECONDS}
    with Consumer(workspace.address, **options):
        with Producer(workspace.address, **options) as producer:
            producer.push(PARTICLES)

        wait_until(lambda: "persist_undelivered_particles 2" in fetch_http(url, "/metrics")[1])
        families = list(parser.text_string_to_metric_families(fetch_http(url, "/metrics")[1]))
        types = {sample.name: family.type for family in families for sample in family.samples}
        samples = [sample for family in families for sample in family.samples]
        last_samples = {sample.name: sample for sample in samples}
        for metric_type, series in METRICS.items():
            for name, _, labels in (item.partition(":") for item in series.split()):
                assert types[f"persist_{name}"] == metric_type
                assert set(re.findall(r"\w+", labels)) <= last_samples[f"persist_{name}"].labels.keys()
        causes = {sample.labels["cause"] for sample in samples if sample.name == "persist_gaps_total"}
        assert {"producer_lost", "consumer_lost", "positions_skipped"} <= causes
        assert last_samples["persist_store_capacity_bytes"].value == pytest.approx(3 << 20, rel=1e-3)
        assert "process_cpu_seconds_total" in types

        # The consumer has not taken its block, so the drain lasts until the second signal.
        service.popen.terminate()
        wait_until(lambda: fetch_http(url, "/ready") == (503, "draining"))
        assert fetch_http(url, "/live") == (200, "draining")
        assert service.stop_with_signal() == 0
