"""Measure latency and throughput beside the baselines, and check the speed targets."""

import argparse
import json
import math
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from bench.harness import report
from bench.harness.config import QUICK_CONFIG, RunConfig
from bench.harness.machine import describe_machine
from bench.harness.processes import REPOSITORY_ROOT
from bench.harness.report import Results
from bench.harness.rows import Row, WrongResult, format_error
from bench.harness.runner import run_suite
from bench.suites import SUITES

SAVE_INTERVAL_SECONDS = 1
DEFAULT_SUITES = [name for name, suite in SUITES.items() if suite.is_default]


def parse_suite_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in SUITES:
            raise argparse.ArgumentTypeError(f"unknown suite {name!r}; choose from {', '.join(SUITES)}")
    return [name for name in SUITES if name in names]


def parse_positive_number(text: str) -> float:
    value = float(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number above 0, not {text}")
    return value


def parse_existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def build_parser() -> argparse.ArgumentParser:
    suite_lines = [
        f"  {'*' if suite.is_default else ' '} {name:10} {suite.description}"
        for name, suite in SUITES.items()
    ]
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog="\n".join(["suites (* runs by default):", *suite_lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", type=parse_suite_names, metavar="SUITE,...", help="run these suites")
    add("--out", type=Path, metavar="DIR", help="default: build/bench, or the directory of --report")
    add("--quick", action="store_true", help="few sizes and short runs, to test the suites")
    add("--timeout", type=parse_positive_number, metavar="SECONDS", help="replaces each suite's own timeout")
    add("--commit", metavar="HASH", help="record this commit instead of querying git")
    add("--report", type=parse_existing_path, metavar="FILE.json", help="summarize an earlier run")
    add(
        "--update-docs", action="store_true", help="with --report: rewrite docs/performance.md, bench/results"
    )
    add = parser.add_argument_group("options of individual suites").add_argument
    add("--backend", choices=("auto", "gpu", "cpu"), default="auto", help="of services, compare and live")
    add(
        "--hold",
        type=float,
        metavar="SECONDS",
        help="hold, reduce-hold: the duration (default 60; 0 skips it)",
    )
    add("--cpp", type=parse_existing_path, metavar="PATH", help="cpp: the program that prints its rows")
    add("--baseline", type=parse_existing_path, metavar="DIR", help="compare: a copy of another commit")
    add(
        "--recordings",
        type=parse_existing_path,
        metavar="DIR",
        help="estimation, motion, live: the recordings",
    )
    add(
        "--seconds",
        type=parse_positive_number,
        help="compare, cluster, estimation, live, motion: the duration",
    )
    add("--speed", type=parse_positive_number, default=RunConfig.speed, help="live: 1 is the recorded rate")
    add("--subjects", metavar="NAME,...", help="estimation, motion, files: only these, such as gpu,pytorch")
    return parser


def build_config(arguments: argparse.Namespace, has_gpu: bool) -> RunConfig:
    defaults = QUICK_CONFIG if arguments.quick else RunConfig()
    default_backend = "gpu" if has_gpu else "cpu"
    return replace(
        defaults,
        has_gpu=has_gpu,
        backend=default_backend if arguments.backend == "auto" else arguments.backend,
        hold_seconds=defaults.hold_seconds if arguments.hold is None else arguments.hold,
        seconds=arguments.seconds or defaults.seconds,
        speed=arguments.speed,
        subjects=tuple(arguments.subjects.split(",")) if arguments.subjects else (),
        cpp=arguments.cpp,
        recordings=arguments.recordings,
        baseline=arguments.baseline,
    )


def save_summary(results: Results, output_directory: Path) -> str:
    summary = report.format_summary(report.build_sections(results, SUITES))
    report.save_results(results, summary, output_directory)
    return summary


def run_suites(arguments: argparse.Namespace, config: RunConfig, results: Results, directory: Path) -> None:
    for name in arguments.only or DEFAULT_SUITES:
        suite = SUITES[name]
        if requirement := suite.find_missing_requirement(config):
            print(f"{name}: skipped, requires {requirement}", file=sys.stderr)
            continue
        requested_seconds = (
            config.hold_seconds if suite.required_option == "hold_seconds" else config.seconds or 0
        )
        timeout = arguments.timeout or suite.timeout_seconds + 1.5 * requested_seconds
        start_time = time.monotonic()
        save_time = start_time
        for row in run_suite(name, suite, config, timeout):
            results.rows.append(row)
            if time.monotonic() > save_time + SAVE_INTERVAL_SECONDS:
                save_summary(results, directory)
                save_time = time.monotonic()
        results.seconds[name] = round(time.monotonic() - start_time, 1)
        save_summary(results, directory)
        print(f"{name}: {results.seconds[name]} s", file=sys.stderr, flush=True)


def save_plots(results: Results, output_directory: Path) -> None:
    try:
        from bench.suites import plots
    except ImportError as error:
        print(f"no plots ({format_error(error)}): install the plots extra", file=sys.stderr)
    else:
        plots.save_plots(results, output_directory)


def update_docs(results: Results) -> None:
    """Raises `ValueError` unless `results` is a full run, because a partial one would remove figures."""
    if results.quick:
        raise ValueError("the results are from a --quick run")
    completed = {row["suite"] for row in results.rows if "error" not in row}
    if missing := [name for name in DEFAULT_SUITES if name not in completed]:
        raise ValueError(f"the results have no rows of {', '.join(missing)}")
    sections = report.build_sections(results, SUITES)
    page_path = REPOSITORY_ROOT / "docs/performance.md"
    page = report.replace_generated_blocks(page_path.read_text(encoding="utf-8"), sections)
    page_path.write_text(page, encoding="utf-8")
    results_directory = REPOSITORY_ROOT / "bench/results"
    (results_directory / "results.md").write_text(report.format_summary(sections), encoding="utf-8")
    save_plots(results, results_directory)


def is_fatal(row: Row) -> bool:
    """Returns whether `row` reports a wrong result, or a suite that failed for another reason than a library."""
    error = row.get("error", "")
    if row["kind"] == "suite":
        return not error.startswith(ModuleNotFoundError.__name__)
    return WrongResult.__name__ in error


def main() -> int:
    parser = build_parser()
    arguments = parser.parse_args()
    if arguments.hold is not None and not 0 <= arguments.hold <= 600:
        parser.error(f"--hold={arguments.hold} is outside the valid range 0..600")
    if arguments.update_docs and not arguments.report:
        parser.error("--update-docs requires --report")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the current suite is stopped
    output_directory = arguments.out or (arguments.report.parent if arguments.report else Path("build/bench"))
    if arguments.report:
        try:
            results = Results(**json.loads(arguments.report.read_text(encoding="utf-8")))
            if arguments.update_docs:
                update_docs(results)
                return 0
        except (OSError, TypeError, ValueError) as error:
            parser.error(f"--report={arguments.report}: {error}")
        output_directory.mkdir(parents=True, exist_ok=True)
    else:
        results = Results(describe_machine(arguments.commit), arguments.quick)
        config = build_config(arguments, has_gpu=results.machine["card"] is not None)
        if arguments.only and all(SUITES[name].find_missing_requirement(config) for name in arguments.only):
            name = arguments.only[0]
            parser.error(f"the suite {name} requires {SUITES[name].find_missing_requirement(config)}")
        output_directory.mkdir(parents=True, exist_ok=True)
        try:
            run_suites(arguments, config, results, output_directory)
        except KeyboardInterrupt:
            print(save_summary(results, output_directory), end="")
            print(f"interrupted: the completed rows are in {output_directory}", file=sys.stderr)
            return 130
    print(save_summary(results, output_directory), end="", flush=True)
    if any(row["suite"] in DEFAULT_SUITES for row in results.rows):
        save_plots(results, output_directory)
    return 1 if any(map(is_fatal, results.rows)) else 0


if __name__ == "__main__":
    sys.exit(main())
