import numpy as np
import pytest

from persist.service.store import latency


@pytest.mark.parametrize("backlog_pushes", [1, 50, 100_000])
def test_histogram_matches_timing_every_particle(backlog_pushes, rng):
    recorder = latency.LatencyRecorder()
    push_count = max(2 * backlog_pushes, 1000)
    counts = rng.integers(1, 9, push_count)
    times_ns = np.cumsum(rng.integers(1, 10**5, push_count))
    totals = np.cumsum(counts)
    accepted_at_ns = np.repeat(times_ns, counts)
    latencies = []
    delivered_total = 0
    for push_number, (now_ns, total) in enumerate(zip(times_ns.tolist(), totals.tolist(), strict=True), 1):
        latency.record_accepted(recorder.address, total, now_ns)
        if push_number % backlog_pushes == 0:
            ends_within_push = push_number % 2 == 1 and push_number < push_count
            end = total - 1 if ends_within_push else total
            latency.record_delivered(recorder.address, end, False, now_ns + 1)
            latency.record_delivered(
                recorder.address, delivered_total, False, now_ns + 1
            )  # as after a restart
            latencies.append(now_ns + 1 - accepted_at_ns[delivered_total:end])
            delivered_total = end
    latencies = np.concatenate(latencies)
    histogram = recorder.get_histogram()
    max_error_ns = latencies.max() >> latency.MERGE_SHIFT
    assert histogram.counts[-1] == totals[-1]
    assert (
        -1e-9 <= (histogram.sum_seconds - latencies.sum() / 1e9) / len(latencies) <= (max_error_ns + 1) / 1e9
    )
    for bound, count in zip(latency.BOUNDS_NS, histogram.counts, strict=False):
        assert (latencies + max_error_ns <= bound).sum() <= count <= (latencies <= bound).sum()
