"""`status`: a service's report of its state, or a cluster's in the same form, merged from those of its shards."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from persist.clients.blocking import run_blocking
from persist.clients.cluster.directory import Directory, ShardEndpoint
from persist.clients.connection.requests import wait_for_reply
from persist.clients.session.replies import ClusterRedirect
from persist.clients.transports.zeromq import ZmqTransport, create_transport
from persist.clients.waiting import parse_timeout
from persist.errors import Unreachable
from persist.protocol import codec, messages
from persist.protocol.keys import KeyPath

type Report = dict[str, Any]

SHARD_FIELDS = ("backend", "device", "accepted", "undelivered", "stored_bytes")


def status(
    address: str | None = None,
    *,
    key: KeyPath | None = None,
    service_key: KeyPath | None = None,
    timeout: float | None = 3,
) -> Report:
    """Returns what the service stores, who is connected, and what it is waiting for. A cluster adds `shards`."""
    seconds = parse_timeout(timeout)
    with contextlib.closing(create_transport(address, key, service_key)) as transport:
        try:
            return _request_report(transport, seconds)
        except ClusterRedirect as redirect:
            listing = redirect.shards
        directory = Directory(transport, listing)
        return _merge_reports(directory, _request_shard_reports(directory, seconds))


def _request_report(transport: ZmqTransport, timeout: float) -> Report:
    run_blocking(transport.open(codec.Encoder().encode(messages.Status()), timeout))
    report = run_blocking(wait_for_reply(transport, messages.Report, timeout)).status
    return {name: list(value) if isinstance(value, tuple) else value for name, value in report.items()}


def _request_shard_reports(directory: Directory, timeout: float) -> list[Report | None]:
    """Returns None for each shard that does not answer."""

    def request_shard_report(endpoint: ShardEndpoint) -> Report | None:
        if not endpoint.address:
            return None
        with contextlib.closing(ZmqTransport(endpoint.address, directory.keys)) as transport:
            try:
                return _request_report(transport, timeout)
            except Unreachable:
                return None

    with ThreadPoolExecutor(len(directory.endpoints)) as pool:  # so that the shards' timeouts overlap
        return list(pool.map(request_shard_report, directory.endpoints))


def _merge_reports(directory: Directory, shard_reports: list[Report | None]) -> Report:
    reports = [report for report in shard_reports if report]
    if not reports:
        raise Unreachable(
            f"no shard of the cluster at {directory.address} answers; Ray may be restarting them"
        )
    shards = [_summarize_shard(directory, index, report) for index, report in enumerate(shard_reports)]
    # A restarted shard counts from zero again, and one shard's report is enough for delivery.
    leading_report = max(reports, key=lambda report: (report["accepted"], -report["undelivered"]))
    reasons = [f"shard {shard['shard']} does not answer" for shard in shards if not shard["answers"]]
    reasons += [report["waiting_for"] for report in [leading_report, *reports]]
    return leading_report | {
        "matrices": directory.service_info.matrices,
        "bank_version": directory.service_info.bank_version,
        "launches": sum(report["launches"] for report in reports),
        "refused_messages": sum(report["refused_messages"] for report in reports),
        "stored_bytes": max(report["stored_bytes"] for report in reports),
        "store_full": any(report["store_full"] for report in reports),
        "waiting_for": next(filter(None, reasons), ""),
        "producers": _merge_clients(reports, "producers", accepted=min, delivered=max),
        "consumers": _merge_clients(reports, "consumers", lag=max),
        "shards": shards,
    }


def _summarize_shard(directory: Directory, index: int, report: Report | None) -> Report:
    summary = {
        "shard": index,
        "start": directory.matrix_ranges[index].start,
        "stop": directory.matrix_ranges[index].stop,
        "host": directory.endpoints[index].host_name,
        "address": directory.endpoints[index].address,
        "answers": report is not None,
    }
    return summary | {name: report[name] if report else None for name in SHARD_FIELDS}


def _merge_clients(
    reports: list[Report], role: str, **reducers: Callable[[Iterable[Any]], Any]
) -> list[Report]:
    """Returns one row for each client. Its transport is "shm" if it uses shared memory with any shard."""
    rows_by_id: dict[str, list[Report]] = {}
    for report in reports:
        for row in report[role]:
            rows_by_id.setdefault(row["id"], []).append(row)
    reducers |= {"connected": all, "transport": min}
    return [
        rows[0] | {name: reduce(row[name] for row in rows) for name, reduce in reducers.items()}
        for rows in rows_by_id.values()
    ]
