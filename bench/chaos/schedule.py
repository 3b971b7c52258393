"""The participants, and the faults that a seed selects for them."""

import random
from typing import Any, Literal, NamedTuple

# A slot gets a new process after a kill. Only the service, the viewer and the "killed" slots are ever killed.
PRODUCER_SLOTS = ("steady-producer", "evicted-producer", "killed-producer")
CONSUMER_OPTIONS: dict[str, dict[str, Any]] = {
    "borrowing-consumer": {"copy": False},
    "selecting-consumer": {"transforms": [1, 0]},
    "evicted-consumer": {"transform_range": [1, 2]},
    "killed-consumer": {"copy": False, "transform_range": [0, 1]},
    "nearest-consumer": {"reduction": "nearest"},
    "gate-consumer": {"reduction": "gate"},
    "histogram-consumer": {"reduction": "histogram"},
    "viewer": {},
}
BLOCKING_CONSUMER_SLOTS = tuple(slot for slot in CONSUMER_OPTIONS if slot != "viewer")

ROUND_SECONDS = 8  # each round has every kind of fault
MAX_STOP_FRACTION = 0.2  # of the grace period, so that several consecutive stops fit in it
# A slow process is stopped for most of each cycle.
SLOW_SECONDS = 0.5
SLOW_CYCLE_SECONDS = 0.025
SLOW_STOPPED_SECONDS = 0.02

# "evict" is a stop that lasts longer than the grace period.
type Action = Literal["kill", "start", "stop", "evict", "resume", "swap"]


class Step(NamedTuple):
    time: float  # in seconds, on a clock that is paused while the service starts
    action: Action
    slot: str
    fault: str = ""  # the report's key; empty for a step that continues a fault


class ScheduleBuilder:
    def __init__(self, seed: int, round_seconds: float, grace: float) -> None:
        self.steps: list[Step] = []
        self._rng = random.Random(seed)
        self._round_seconds = round_seconds
        self._grace = grace
        self._round_start = 0.0

    def add_round(self, round_index: int) -> None:
        self._round_start = round_index * self._round_seconds
        self._add_crashes(is_first_round=round_index == 0)
        self._add_stops("service", ("service",), stop_count=1)
        self._add_stops("producer", PRODUCER_SLOTS, stop_count=2)
        self._add_stops("consumer", BLOCKING_CONSUMER_SLOTS, stop_count=2)
        time = self._draw_time()
        self._add_stop(time, time + self._grace * MAX_STOP_FRACTION, "viewer", "stop viewer")
        self.steps += [Step(self._draw_time(), "swap", "service", "swap bank") for _ in range(4)]

    def _add_crashes(self, is_first_round: bool) -> None:
        # Early in the round, so that the last service runs long enough for its memory to be compared.
        crash_time = self._draw_time(0.1, 0.2)
        if is_first_round:  # a second crash, during the replay after the first
            crash_time = self._add_kill(crash_time, "service", "service") + self._rng.uniform(0.1, 0.6)
        restart_time = self._add_kill(crash_time, "service", "service")
        for role in "producer", "consumer":
            resume_time = restart_time + self._grace + 0.5
            self._add_stop(crash_time - 0.05, resume_time, f"evicted-{role}", f"outstay {role}", "evict")
        # With the service dead, this producer holds the only copy of its particles.
        replacement_time = self._add_kill(crash_time + 0.01, "killed-producer", "producer")
        self._add_kill(max(self._draw_time(0.4, 0.6), replacement_time + 0.1), "killed-producer", "producer")
        self._add_kill(self._draw_time(0.05, 0.5), "killed-consumer", "consumer")
        self._add_kill(self._draw_time(), "viewer", "viewer")

    def _add_stops(self, role: str, slots: tuple[str, ...], stop_count: int) -> None:
        """Adds `stop_count` single stops and one slow period."""
        for _ in range(stop_count):
            time = self._draw_time()
            duration = self._grace * self._rng.uniform(0.02, MAX_STOP_FRACTION)
            self._add_stop(time, time + duration, self._rng.choice(slots), f"stop {role}")
        slow_start = self._draw_time()
        slot = self._rng.choice(slots)
        for cycle in range(round(SLOW_SECONDS / SLOW_CYCLE_SECONDS)):
            time = slow_start + cycle * SLOW_CYCLE_SECONDS
            self._add_stop(time, time + SLOW_STOPPED_SECONDS, slot, "" if cycle else f"slow {role}")

    def _add_kill(self, time: float, slot: str, role: str) -> float:
        """Returns the time at which the replacement starts."""
        start_time = time + self._rng.uniform(0.05, 0.2)
        self.steps += [Step(time, "kill", slot, f"kill {role}"), Step(start_time, "start", slot)]
        return start_time

    def _add_stop(
        self, time: float, resume_time: float, slot: str, fault: str, action: Action = "stop"
    ) -> None:
        self.steps += [Step(time, action, slot, fault), Step(resume_time, "resume", slot)]

    def _draw_time(self, min_fraction: float = 0.0, max_fraction: float = 0.9) -> float:
        return self._round_start + self._round_seconds * self._rng.uniform(min_fraction, max_fraction)


def build_schedule(seed: int, seconds: float, grace: float) -> list[Step]:
    round_count = max(round(seconds / ROUND_SECONDS), 1)
    builder = ScheduleBuilder(seed, seconds / round_count, grace)
    for round_index in range(round_count):
        builder.add_round(round_index)
    return sorted(builder.steps)
