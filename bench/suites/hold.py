"""The highest rate that one producer and one consumer sustain over shared memory without loss.

Short trials step down from the bulk rate until the lag stops growing. That rate is then offered for the whole
duration, and counts as held if every particle arrives and the lag stays within `MAX_LAG_MS`.
"""

import numpy as np

from bench.harness import traffic
from bench.harness.arrivals import Arrivals
from bench.harness.config import DEFAULT_CASE, RunConfig
from bench.harness.rows import Recorder, Row
from bench.harness.service_fixture import ServiceFixture
from bench.harness.traffic import Traffic

BULK_RATE_FRACTIONS = (0.97, 0.94, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2, 0.1)
MAX_TRIAL_GROWTH_MS = 2  # of the median lag, from the first quarter of a trial to the last
MAX_TRIAL_LAG_MS = 25
MAX_LAG_MS = 250
SERIES_LENGTH = 120


def run(recorder: Recorder, config: RunConfig) -> None:
    with ServiceFixture(config.backend) as service:
        service.client_pool.get_workers(2)  # they import while the service starts
        with recorder.record_row("hold", "shm", seconds=config.hold_seconds) as row, service.use_bank():
            rate = _find_sustainable_rate(service, 20 * config.base_seconds)
            row["offered_per_s"] = rate
            row |= _measure_lag_and_memory(service, Arrivals("fixed", rate, config.hold_seconds))


def _find_sustainable_rate(service: ServiceFixture, trial_seconds: float) -> int:
    bulk_rate: int = traffic.measure_bulk(service, "shm", DEFAULT_CASE, trial_seconds)["particles_per_s"]
    for fraction in BULK_RATE_FRACTIONS:
        lags_ns = traffic.measure_latencies(
            service, "shm", Arrivals("fixed", fraction * bulk_rate, trial_seconds)
        )
        early_ms, *_, late_ms = (np.median(quarter) / 1e6 for quarter in np.array_split(lags_ns, 4))
        if late_ms < min(early_ms + MAX_TRIAL_GROWTH_MS, MAX_TRIAL_LAG_MS):
            break
    return round(fraction * bulk_rate)


def _measure_lag_and_memory(service: ServiceFixture, arrivals: Arrivals) -> Row:
    memory_mib: list[float] = []
    stream = Traffic(service, "shm", DEFAULT_CASE, arrivals)
    while len(memory_mib) < SERIES_LENGTH and not stream.is_finished(arrivals.seconds / SERIES_LENGTH):
        memory_mib.append(service.read_memory_mib())
    (log,) = stream.collect_logs()
    first_positions = np.cumsum(log.counts) - log.counts  # a block's first particle has waited longest
    lags_ms = (log.times_ns - arrivals.compute_due_times(first_positions)) / 1e6
    series_indices = (log.times_ns / (arrivals.seconds * 1e9) * SERIES_LENGTH).astype(int)
    max_lags_ms = np.zeros(SERIES_LENGTH)
    np.maximum.at(max_lags_ms, np.minimum(series_indices, SERIES_LENGTH - 1), lags_ms)
    second_half_mib = memory_mib[len(memory_mib) // 2 :]
    return {
        "held": bool(lags_ms.max() <= MAX_LAG_MS),
        "halfway_mib": second_half_mib[0],
        "most_after_halfway_mib": max(second_half_mib),
        "lag_series_ms": max_lags_ms.round(3).tolist(),
        "memory_series_mib": memory_mib,
    }
