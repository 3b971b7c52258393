"""Prints each window's motion as a row of a table, of CSV or of JSON."""

import csv
import io
import json
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from persist.cli.output.terminal import print_stdout, write_stdout

if TYPE_CHECKING:
    from persist.motion.search import Motion

type MotionRow = dict[str, Any]


class _Column(NamedTuple):
    heading: str
    key: str
    width: int  # fixed, so that the rows of a live stream line up
    format_spec: str


_ESTIMATE_COLUMNS = {
    "translation": (
        _Column("vx px/s", "vx", 10, ".1f"),
        _Column("vy px/s", "vy", 10, ".1f"),
        _Column("+/-", "uncertainty", 7, ".1f"),
    ),
    "rotation": (
        _Column("wx rad/s", "wx", 8, ".3f"),
        _Column("wy rad/s", "wy", 8, ".3f"),
        _Column("wz rad/s", "wz", 8, ".3f"),
        _Column("+/-", "uncertainty", 6, ".3f"),
    ),
}
_TABLE_COLUMNS = {
    model: (
        _Column("window", "window", 6, "d"),
        _Column("start", "start", 17, ""),
        _Column("span ms", "span_ms", 9, ".2f"),
        _Column("events", "events", 9, ",d"),
        *estimate_columns,
        _Column("score", "score", 10, ".4f"),
        _Column("gain", "gain", 5, ".2f"),
    )
    for model, estimate_columns in _ESTIMATE_COLUMNS.items()
}
_COUNT_LABELS = {"hot_events": "hot", "left_out": "left out", "late": "late", "stray": "stray"}


def convert_to_row(motion: "Motion", **extra_fields: object) -> MotionRow:
    """The keys, and their order, are those of `--json` and `--csv`."""
    window = motion.window
    scores = motion.coarse
    vx, vy = motion.velocity or (None, None)
    wx, wy, wz = motion.angular_velocity or (None, None, None)
    return {
        "window": window.index,
        "segment": window.segment,
        "start": window.start,
        "end": window.end,
        "span_ms": round(window.span_s * 1000, 6),
        "events": scores.events,
        "vx": vx,
        "vy": vy,
        "matrix": motion.matrix,
        "score": motion.score,
        "rest": motion.rest,
        "gain": motion.gain,
        "edge": motion.edge,
        "partial": window.partial,
        "hot_events": scores.hot_events,
        "left_out": scores.left_out,
        "late": window.late,
        "stray": window.stray,
        **extra_fields,
        "wx": wx,
        "wy": wy,
        "wz": wz,
        "uncertainty": motion.uncertainty,
        "reason": motion.reason,
    }


class MotionReport:
    """Prints rows as they are added."""

    def __init__(self, output_format: Literal["table", "csv", "json"]) -> None:
        self._output_format = output_format
        self.row_count = 0

    def add_motion(self, motion: "Motion", **extra_fields: object) -> None:
        row = convert_to_row(motion, **extra_fields)
        match self._output_format:
            case "json":
                print_stdout(json.dumps(row))
            case "csv":
                write_stdout(_format_csv_row(row, with_header=self.row_count == 0))
            case "table":
                columns = _TABLE_COLUMNS[motion.model.name]
                if self.row_count == 0:
                    print_stdout(_format_table_header(columns))
                print_stdout(_format_table_row(row, columns))
        self.row_count += 1


def _format_csv_row(row: MotionRow, with_header: bool) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if with_header:
        writer.writerow(row.keys())
    writer.writerow(row.values())
    return text.getvalue()


def _format_table_header(columns: tuple[_Column, ...]) -> str:
    return "  ".join([*(column.heading.rjust(column.width) for column in columns), "notes"])


def _format_table_row(row: MotionRow, columns: tuple[_Column, ...]) -> str:
    if isinstance(row["start"], float):
        row = row | {"start": f"{row['start']:.6f}".removesuffix(".000000")}
    cells = [
        ("-" if row[column.key] is None else format(row[column.key], column.format_spec)).rjust(column.width)
        for column in columns
    ]
    return "  ".join([*cells, _format_notes(row)]).rstrip()


def _format_notes(row: MotionRow) -> str:
    notes = [f"{key} {row[key]}" for key in ("producer", "matrix") if row.get(key) is not None]
    if row["reason"]:
        notes.append(row["reason"])
    if row["edge"]:
        notes.append("on the grid's edge")
    if row["partial"]:
        notes.append("partial")
    notes += [f"{row[key]:,} {label}" for key, label in _COUNT_LABELS.items() if row[key]]
    return ", ".join(notes)
