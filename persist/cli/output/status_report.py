"""Formats the status of a service or a cluster as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from persist.cli.output.formatting import format_count, format_matrix_count, format_table
from persist.limits import MIB

type StatusReport = Mapping[str, Any]  # as `persist.clients.status` returns it, or with only the key "error"

_SHARD_COLUMNS = ["shard", "matrices", "host", "address", "answers", "device", "undelivered"]


def format_status(report: StatusReport) -> str:
    """Returns the summary, followed by tables of a cluster's shards, the producers and the consumers."""
    if "error" in report:
        return format_table([["error", report["error"]]])[0]
    lines = _format_summary(report)
    if "shards" in report:
        lines += ["", *_format_shards(report["shards"])]
    lines += ["", *_format_clients("producer", report["producers"])]
    lines += ["", *_format_clients("consumer", report["consumers"])]
    return "\n".join(lines)


def _format_summary(report: StatusReport) -> list[str]:
    rows = [["backend", _format_backend(report)]]
    if report["backend"] != "cpu":
        rows.append(["kernel", _format_kernel(report)])
    matrices = format_matrix_count(report["matrices"])
    rows.append(["bank", f"{matrices}, {report['dtype']}, version {report['bank_version']}"])
    rows.append(["particles", _format_particles(report)])
    rows.append(["store", _format_store(report)])
    if report["waiting_for"]:
        rows.append(["waiting", report["waiting_for"]])
    if report["refused_messages"]:
        rows.append(["refused", format_count(report["refused_messages"], "message")])
    return format_table(rows)


def _format_backend(report: StatusReport) -> str:
    text = f"{report['backend']} ({report['reason']}), on {report['device']}"
    if report["cpu_particles"] is not None:
        text += f"; batches of up to {format_count(report['cpu_particles'])} go to the CPU"
    return text


def _format_kernel(report: StatusReport) -> str:
    launches = format_count(report["launches"], "launch", "launches")
    if report["backend"] == "launch":
        return launches
    return f"{'parked' if report['parked'] else 'resident'}, {launches}"


def _format_particles(report: StatusReport) -> str:
    delivered_count = report["accepted"] - report["undelivered"] - report["discarded"]
    text = f"{report['accepted']:,} accepted: {delivered_count:,} delivered, {report['undelivered']:,} undelivered"
    if report["discarded"]:
        text += f", {report['discarded']:,} discarded"
    return text


def _format_store(report: StatusReport) -> str:
    usage = f"{report['stored_bytes'] / MIB:,.1f} of {report['store_bytes'] / MIB:,.1f} MiB"
    text = f"{usage}, {format_count(report['streams'], 'stream')}"
    if report["store_full"]:
        text += "; full, so producers are blocked"
    return text


def _format_shards(shards: Sequence[dict[str, Any]]) -> list[str]:
    rows = [_SHARD_COLUMNS]
    for shard in shards:
        fields = shard | {"matrices": f"{shard['start']}:{shard['stop']}"}
        rows.append([_format_cell(fields[column], column) for column in _SHARD_COLUMNS])
    return format_table(rows)


def _format_clients(role: str, clients: Sequence[dict[str, Any]]) -> list[str]:
    if not clients:
        return [f"no {role}s"]
    header = [role if column == "id" else column for column in clients[0]]
    rows = [[_format_cell(client.get(column), column) for column in clients[0]] for client in clients]
    return format_table([header, *rows])


def _format_cell(value: object, column: str) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int() if column != "pid":  # a pid is pasted into other commands
            return f"{value:,}"
    return str(value)
