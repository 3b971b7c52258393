"""Kill, stop and slow a service and its clients under load, and account for every particle."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.chaos.run import ChaosConfig, ChaosRun

MAX_PRINTED_PROBLEMS = 10
MIN_SECONDS = 4


def format_summary(report: dict[str, Any]) -> str:
    config = report["plan"]
    counts = report["counts"]
    problems = report["problems"]
    memory = (
        f"{phase} {mib['private']} + {mib['shared']} shared" for phase, mib in report["memory_mib"].items()
    )
    lines = [
        f"seed {config['seed']}, {config['transport']}, backend {report['backend']}: {report['seconds']} s",
        "faults     " + ", ".join(f"{fault} {count}" for fault, count in report["faults"].items()),
        f"particles  {counts['pushed']:,} pushed, {counts['seen']:,} seen, "
        f"{counts['died_with_producers']:,} lost with killed producers; {counts['checked']:,} checked in total",
        f"gaps       {counts['unknown_gaps']} of unknown length, {counts['known_gaps']} of known length "
        f"({counts['in_known_gaps']:,} particles); viewers skipped {counts['skipped_by_viewers']:,}",
        f"windows    {counts['windows']:,}, of which {counts['incomplete_windows']:,} are marked as incomplete",
        f"memory     MiB in the last service, whose store is {config['store_mib']}: {'; '.join(memory)}",
        *problems[:MAX_PRINTED_PROBLEMS],
        f"FAILED, with {len(problems)} problems" if problems else "every particle is accounted for",
    ]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.chaos", description=__doc__)
    add = parser.add_argument
    add("--particles", type=int, help="the minimum number to deliver")
    add("--transport", choices=["zmq", "shm", "mixed"])
    add("--backend", help="as for `persist serve`")
    add("--seed", type=int, help="selects the faults and their times")
    add("--seconds", type=float, help=f"the duration of the faults; at least {MIN_SECONDS}")
    add("--grace", type=float, help="as for `persist serve`")
    add("--store", type=int, dest="store_mib", help="as for `persist serve`")
    add("--limit", type=float, help="the timeout in seconds of each phase after the last fault")
    add("--out", type=Path, help="also write the report to this JSON file")
    options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    output_path = options.pop("out", None)
    config = ChaosConfig(**options)
    if config.seconds < MIN_SECONDS:
        parser.error(f"--seconds={config.seconds:g} is below the minimum of {MIN_SECONDS}")
    if config.particles < 1:
        parser.error(f"--particles={config.particles} is below the minimum of 1")

    directory = Path(tempfile.mkdtemp(prefix="persist-chaos-"))
    report = ChaosRun(config, directory).execute()
    print(format_summary(report))
    if report["problems"]:
        print(f"the logs are in {directory}")
    else:
        shutil.rmtree(directory)
    if output_path:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.write_text(json.dumps(report, indent=2) + "\n")
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
