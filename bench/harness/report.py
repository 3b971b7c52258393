"""The results of a run: `results.json` has every row, and `results.md` the summary."""

import json
import pkgutil
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.harness.machine import format_machine
from bench.harness.rows import Row
from bench.harness.runner import Suite
from bench.harness.tables import Section, tabulate_rows

GENERATED_BLOCK = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


@dataclass
class Results:
    machine: dict[str, Any]
    quick: bool
    seconds: dict[str, float] = field(default_factory=dict)  # by suite name
    rows: list[Row] = field(default_factory=list)


def build_sections(results: Results, suites: Mapping[str, Suite]) -> list[Section]:
    versions = ", ".join(f"{name} {version}" for name, version in results.machine["versions"].items())
    machine = f"{format_machine(results.machine)}. {versions}."
    if results.quick:
        machine += " A quick run: too short to quote."
    sections = [Section("Machine", machine)]
    successful_rows = [row for row in results.rows if "error" not in row]
    summarizers = []
    for name in dict.fromkeys(row["suite"] for row in successful_rows):
        summarizer = suites[name].summarizer
        if summarizer is None:
            sections.append(Section(name, tabulate_rows([r for r in successful_rows if r["suite"] == name])))
        elif summarizer not in summarizers:
            summarizers.append(summarizer)
            sections += pkgutil.resolve_name(summarizer)(successful_rows)
    if failures := _format_failures(results.rows):
        sections.append(Section("Not measured", failures))
    return sections


def format_summary(sections: list[Section]) -> str:
    return "# Benchmark results\n" + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections)


def save_results(results: Results, summary: str, output_directory: Path) -> None:
    """Replaces each file atomically, so that a killed run leaves complete files."""
    for name, text in {"results.json": json.dumps(asdict(results)), "results.md": summary}.items():
        temporary_path = output_directory / f"{name}.partial"
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(output_directory / name)


def replace_generated_blocks(page: str, sections: list[Section]) -> str:
    """Returns `page` with each `<!-- generated: TITLE -->` block holding the section of that title."""
    bodies = dict(sections)

    def replace_block(match: re.Match[str]) -> str:
        start_marker, title, end_marker = match.groups()
        if title not in bodies:
            raise ValueError(f"the results have no section {title!r}")
        return f"{start_marker}\n{bodies[title]}\n\n{end_marker}"

    return GENERATED_BLOCK.sub(replace_block, page)


def _format_failures(rows: list[Row]) -> str:
    """Returns one list item for each distinct error, including those of a baseline's variants."""
    subjects: defaultdict[str, list[str]] = defaultdict(list)
    for row in rows:
        if "error" in row:
            subjects[row["error"]].append(row["subject"])
        for variant, outcome in row.get("forms", {}).items():
            if isinstance(outcome, str):
                subjects[f"variant {variant!r}: {outcome}"].append(row["subject"])
    return "\n".join(f"- {', '.join(dict.fromkeys(names))}: {error}" for error, names in subjects.items())
