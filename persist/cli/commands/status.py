"""`persist status`: shows a service's state and its clients."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import typer

from persist.cli.options import common
from persist.cli.output.formatting import format_count, format_error
from persist.cli.output.status_report import StatusReport, format_status
from persist.cli.output.terminal import write_stdout
from persist.cli.runtime import signals
from persist.errors import Unreachable

app = typer.Typer()

_WATCH_INTERVAL_SECONDS = 1.0


@app.command("status")
def show_status(
    address: common.Address = None,
    as_json: common.Json = False,
    watch: common.Watch = False,
    key: common.Key = None,
    service_key: common.ServiceKey = None,
) -> None:
    """Show the state and the clients of a service or a cluster."""
    from persist import clients

    fetch_report = partial(clients.status, address, key=key, service_key=service_key)
    if watch:
        with suppress(signals.Interrupted):
            _print_reports(_poll_reports(fetch_report), as_json)
        return
    report = fetch_report()
    write_stdout((json.dumps(report) if as_json else format_status(report)) + "\n")
    if unresponsive_shards := [shard for shard in report.get("shards", ()) if not shard["answers"]]:
        raise Unreachable(
            f"no answer from {format_count(len(unresponsive_shards), 'shard')}; "
            "Ray restarts a shard on any node with free resources"
        )


def _poll_reports(fetch_report: Callable[[], StatusReport]) -> Iterator[StatusReport]:
    """An unreachable service is an error at the first request only: later, it may be restarting."""
    report = fetch_report()
    while True:
        yield report
        time.sleep(_WATCH_INTERVAL_SECONDS)
        try:
            report = fetch_report()
        except Unreachable as error:
            report = {"error": format_error(error)}


def _print_reports(reports: Iterator[StatusReport], as_json: bool) -> None:
    if as_json:
        for report in reports:
            write_stdout(json.dumps(report) + "\n")
    elif sys.stdout.isatty():
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as display:
            for report in reports:
                display.update(Text(format_status(report)), refresh=True)
    else:
        for report in reports:
            write_stdout(format_status(report) + "\n\n")
