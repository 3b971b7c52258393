"""Each particle format's read rate beside a bare call to a library, and the peak memory at two file sizes."""

import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.harness.config import RunConfig
from bench.harness.processes import REPOSITORY_ROOT
from bench.harness.rows import Recorder, Row, WrongResult, select_rows
from bench.harness.tables import Section, format_table
from persist.files import open_particles
from tests.support import event_files

DEFAULT_SECONDS = 1  # the event counts are proportional to it
SIZE_RATIO = 10
PEAK_MEMORY_PROGRAM = """
import re, sys
from persist.files import open_particles
with open_particles(sys.argv[1]) as file:
    sum(map(len, file))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def load_npz(path: Path) -> object:
    with np.load(path) as archive:
        return dict(archive)


def load_csv(path: Path) -> object:
    return np.loadtxt(path, delimiter=",", skiprows=1)


def load_with_eventcv(path: Path) -> object:
    return importlib.import_module("eventcv").load(str(path), sensor_size=event_files.SENSOR).numpy()


def load_with_dv_processing(path: Path) -> object:
    recording = importlib.import_module("dv_processing").io.MonoCameraRecording(str(path))
    return sum(len(batch.numpy()) for batch in iter(recording.getNextEventBatch, None))


def load_with_h5py(path: Path) -> object:
    with importlib.import_module("h5py").File(path) as root:
        return [dataset[:] for dataset in root["events"].values()]


def load_with_pyarrow(path: Path) -> object:
    table = importlib.import_module("pyarrow.parquet").read_table(path, use_threads=False)
    return [column.to_numpy() for column in table.columns]


def load_with_rosbags(path: Path) -> list[Any]:
    with importlib.import_module("rosbags.highlevel").AnyReader([path]) as bag:
        return [bag.deserialize(data, connection.msgtype).events for connection, _, data in bag.messages()]


def load_evt3_bag(path: Path) -> object:
    raw_path = path.with_suffix(".raw")
    raw_path.write_bytes(b"".join([event_files.EVT3_HEADER, *load_with_rosbags(path)]))
    return load_with_eventcv(raw_path)


def write_float_rows(path: Path, events: Any) -> None:
    np.save(path, np.column_stack(event_files.get_columns(events)).astype(np.float64))


def write_with_dv_processing(path: Path, events: Any) -> None:
    """dv-processing reads only the packets in the closing table, which `event_files` leaves empty."""
    dv = importlib.import_module("dv_processing")
    writer = dv.io.MonoCameraWriter(
        str(path), dv.io.MonoCameraWriter.EventOnlyConfig("camera", event_files.SENSOR)
    )
    for packet in event_files.split_evenly(events, 10_000):
        store = dv.EventStore()
        for x, y, t, p in packet.tolist():
            store.push_back(t, x, y, bool(p))
        writer.writeEvents(store)


class FileCase(NamedTuple):
    title: str
    file_name: str  # in event_files.WRITERS
    event_count: int  # of the larger file
    baseline: str | None = None
    load_baseline: Callable[[Path], object] | None = None
    write: Callable[[Path, Any], None] | None = None  # replaces the one in event_files.WRITERS


CASES = [
    FileCase(".npy records", "events.npy", 10_000_000, "np.load", np.load),
    FileCase(".npy (N, 4)", "events.npy", 10_000_000, "np.load", np.load, write_float_rows),
    FileCase(".npz, compressed", "events.npz", 4_000_000, "np.load", load_npz),
    FileCase("CSV", "events.csv", 3_000_000, "np.loadtxt", load_csv),
    FileCase("CSV, gzipped", "events.csv.gz", 3_000_000, "np.loadtxt", load_csv),
    FileCase("Parquet", "events.parquet", 10_000_000, "pyarrow", load_with_pyarrow),
    FileCase("HDF5, DSEC with Blosc", "dsec.h5", 10_000_000, "h5py", load_with_h5py),
    FileCase("HDF5, uncompressed", "dsec.h5", 10_000_000, "h5py", load_with_h5py, event_files.write_dsec),
    FileCase("EVT2", "evt2.raw", 10_000_000, "eventcv", load_with_eventcv),
    FileCase("EVT3", "evt3.raw", 10_000_000, "eventcv", load_with_eventcv),
    FileCase("DAT", "events.dat", 10_000_000, "eventcv", load_with_eventcv),
    FileCase("AEDAT 2.0", "events.aedat", 10_000_000, "eventcv", load_with_eventcv),
    FileCase(
        "AEDAT 4, LZ4",
        "events.aedat4",
        5_000_000,
        "dv-processing",
        load_with_dv_processing,
        write_with_dv_processing,
    ),
    FileCase("ROS 1 bag, dvs_msgs", "dvs.bag", 1_000_000, "rosbags", load_with_rosbags),
    FileCase("MCAP, EVT3", "evt3.mcap", 10_000_000, "rosbags, eventcv", load_evt3_bag),
    FileCase("N-MNIST", "nmnist.bin", 10_000_000),
    FileCase(".tpx3", "hits.tpx3", 10_000_000),
    FileCase(".t3pa", "hits.t3pa", 2_000_000, "np.loadtxt", lambda path: np.loadtxt(path, skiprows=1)),
]


def count_particles(path: Path) -> int:
    with open_particles(path) as file:
        return sum(map(len, file))


def measure_cpu_seconds(load: Callable[[Path], object], path: Path) -> float:
    start_time = time.process_time()
    load(path)
    return time.process_time() - start_time


def measure_peak_mib(path: Path) -> float:
    command = [sys.executable, "-c", PEAK_MEMORY_PROGRAM, str(path)]
    return int(subprocess.check_output(command, cwd=REPOSITORY_ROOT)) / 1024


def write_file(directory: Path, case: FileCase, event_count: int) -> Path:
    path = directory / str(event_count) / case.file_name
    path.parent.mkdir()
    write = case.write or event_files.WRITERS[case.file_name][1]
    write(path, event_files.make_events(event_count, max_step=1))
    return path


def run(recorder: Recorder, config: RunConfig) -> None:
    for case in CASES:
        if config.subjects and case.file_name not in config.subjects:
            continue
        event_count = max(int(case.event_count * (config.seconds or DEFAULT_SECONDS)), 1000)
        with recorder.record_row("file", case.title) as row, tempfile.TemporaryDirectory() as directory:
            small_path = write_file(Path(directory), case, event_count // SIZE_RATIO)
            path = write_file(Path(directory), case, event_count)
            if (count := count_particles(path)) != event_count:
                raise WrongResult(f"read {count} of {event_count} events")
            loaders = {"events_per_s": count_particles, "baseline_events_per_s": case.load_baseline}
            for _ in range(config.round_count):  # interleaved, so that both see the same load
                for key, load in loaders.items():
                    if load:
                        row[key] = max(row.get(key, 0), event_count / measure_cpu_seconds(load, path))
            row["events"] = event_count
            row["baseline"] = case.baseline
            row["small_peak_mib"] = measure_peak_mib(small_path)
            row["peak_mib"] = measure_peak_mib(path)


def summarize(rows: list[Row]) -> list[Section]:
    headings = [
        "Format",
        "Events",
        "M events/s",
        "Baseline",
        "Its M events/s",
        "Ratio",
        "Peak MiB, 1/10 / full size",
    ]
    lines = []
    for row in select_rows(rows, "file"):
        rate = row["events_per_s"]
        baseline_rate = row.get("baseline_events_per_s")
        comparison = [baseline_rate / 1e6, rate / baseline_rate] if baseline_rate else [None, None]
        peaks = f"{row['small_peak_mib']:.0f} / {row['peak_mib']:.0f}"
        lines.append([row["subject"], row["events"], rate / 1e6, row["baseline"], *comparison, peaks])
    return [Section("File formats", format_table(headings, lines))]
