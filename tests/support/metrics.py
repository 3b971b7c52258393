"""Reading a service's metrics and probes over HTTP."""

import contextlib
import http.client

from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import wait_until


def http_get(url, path):
    """Returns the status and the body."""
    with contextlib.closing(
        http.client.HTTPConnection(url.removeprefix("http://"), timeout=10)
    ) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def read_probes(url):
    """Returns the service's state, and the statuses of /live and /ready."""
    live_status, state = http_get(url, "/live")
    ready_status, _ = http_get(url, "/ready")
    return state.strip(), live_status, ready_status


def scrape_metrics(url):
    """Returns each sample's value, keyed by its name followed by its labels' values."""
    families = text_string_to_metric_families(http_get(url, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def wait_for_metrics(url, **expected):
    """The names are given without the prefix `persist_`."""
    expected = {f"persist_{name}": value for name, value in expected.items()}
    wait_until(lambda: expected.items() <= scrape_metrics(url).items())
