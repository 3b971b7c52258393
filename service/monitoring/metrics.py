"""A service's status as Prometheus metrics. Nothing is kept between scrapes, so a departed client leaves no series."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from persist.service.monitoring.health import Health, MetricsSnapshot, is_live, is_ready
from persist.service.store.latency import BOUNDS_NS

GIL_RELEASE_SECONDS = 0.0002

# The metric's name after `persist_`: its key in the snapshot, and its help.
COUNTERS = {
    "particles_accepted": ("accepted", "Particles taken into the store."),
    "particles_delivered": ("delivered", "Particles that every blocking consumer has taken."),
    "particles_discarded": ("discarded", "Particles that a lossy service threw away."),
    "particles_projected": ("particles", "Particles given to the backend, once for each group of readers."),
    "kernel_launches": ("launches", "Kernel launches."),
    "messages_refused": ("refused_messages", "Messages that were turned away."),
}
GAUGES = {
    "undelivered_particles": ("undelivered", "Particles that wait for a blocking consumer."),
    "store_used_bytes": ("stored_bytes", "Bytes of particles in the store."),
    "store_capacity_bytes": ("store_bytes", "The size of the store."),
    "store_full": ("store_full", "Whether the store holds producers back."),
    "ring_used_particles": ("ring_used", "Particles in buffers A and B that a consumer has yet to take."),
    "ring_capacity_particles": (
        "ring_capacity",
        "Particles that buffers A and B hold with the present bank.",
    ),
    "kernel_parked": ("parked", "Whether nothing of this service is running on the GPU."),
    "bank_matrices": ("matrices", "Matrices in the present bank."),
}
BUCKETS = [floatToGoString(bound / 1e9) for bound in BOUNDS_NS] + ["+Inf"]  # type: ignore[no-untyped-call]


class ServiceCollector(Collector):
    def __init__(self, health: Health) -> None:
        self._health = health

    def collect(self) -> Iterator[Metric]:
        state = self._health.get_state()
        yield GaugeMetricFamily("persist_live", "As the probe /live.", is_live(state))
        yield GaugeMetricFamily("persist_ready", "As the probe /ready.", is_ready(state))
        if is_live(state) and (snapshot := self._health.request_snapshot()):
            for family in _build_families(snapshot):
                time.sleep(GIL_RELEASE_SECONDS)  # formatting holds the GIL, which clients on ZeroMQ wait for
                yield family


def _build_families(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    labels = {name: snapshot[name] for name in ("backend", "device", "dtype", "bank_version")}
    yield InfoMetricFamily("persist_service", "What the service computes with.", labels)
    for family_class, table in (CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES):
        for name, (key, help_text) in table.items():
            yield family_class(f"persist_{name}", help_text, snapshot[key])

    gaps = CounterMetricFamily("persist_gaps", "Events that give a consumer a gap.", labels=["cause"])
    for cause, count in snapshot["gaps"].items():
        gaps.add_metric([cause], count)
    yield gaps

    for role in "producers", "consumers":
        clients = GaugeMetricFamily(f"persist_{role}", f"Connected {role}.", labels=["transport"])
        connected = Counter(client["transport"] for client in snapshot[role] if client["connected"])
        for transport in "shm", "zmq":
            clients.add_metric([transport], connected[transport])
        yield clients

    lags = GaugeMetricFamily(
        "persist_consumer_lag_particles",
        "Particles, and ends of streams, that a consumer has yet to take.",
        labels=["consumer", "on_lag"],
    )
    for consumer in snapshot["consumers"]:
        lags.add_metric([consumer["id"], consumer["on_lag"]], consumer["lag"])
    yield lags

    yield HistogramMetricFamily(
        "persist_delivery_latency_seconds",
        "Each particle's time from accepted to delivered.",
        list(zip(BUCKETS, snapshot["latency"].counts, strict=True)),
        snapshot["latency"].sum_seconds,
    )
