"""A producer or consumer process that logs its events, one JSON array per line.

| Event     | Fields after the time and the event's name                     |
|-----------|----------------------------------------------------------------|
| joined    | id, transport                                                  |
| pushing   | the position at which this push ends                           |
| delivered | position                                                       |
| closed    | position                                                       |
| block     | producer, first, count, missed, whether the values are correct |
| window    | producer, start, count, whether it is complete, and correct    |
| gap       | producer, first, count                                         |
"""

import json
import os
import random
import select
import sys
import time
from collections.abc import Callable
from typing import Any

import persist
from bench.chaos.particles import HISTOGRAM, REDUCTIONS, is_block_correct, is_window_correct, make_batch
from persist.clients import Consumer, Producer

type LogEvent = Callable[..., None]

TIMEOUT_SECONDS = 120  # longer than any fault, so a call that times out has hung
MAX_PUSH_SECONDS = 0.05  # of particles at the current rate
RATE_FRACTION_AFTER_QUOTA = 0.1  # so that late faults still affect traffic


def produce(log_event: LogEvent, rng: random.Random, quota: int, rate: float, **options: Any) -> None:
    """Pushes `rate` particles per second until stdin closes, and then the rest of `quota` without pauses."""
    with Producer(connect_timeout=TIMEOUT_SECONDS, **options) as producer:
        log_event("joined", producer.id, producer.transport)
        due_time = time.monotonic()
        logged_delivered = 0
        while True:
            readable, _, _ = select.select([sys.stdin], [], [], max(due_time - time.monotonic(), 0))
            first = producer.position
            if readable and first >= quota:
                break
            current_rate = rate if first < quota else rate * RATE_FRACTION_AFTER_QUOTA
            max_count = max(int(current_rate * MAX_PUSH_SECONDS), 1)
            count = rng.randint(1, rng.choice([1, min(100, max_count), max_count]))
            particles, polarity = make_batch(producer.id, first, count)
            log_event("pushing", first + count)
            call_ignoring_missing_bank(producer.push, particles, TIMEOUT_SECONDS, polarity=polarity)
            due_time += (producer.position - first) / current_rate
            if first >= quota:
                due_time = max(due_time, time.monotonic())
            if producer.delivered != logged_delivered:
                logged_delivered = producer.delivered
                log_event("delivered", logged_delivered)
        while not call_ignoring_missing_bank(producer.flush, delivered=True, timeout=TIMEOUT_SECONDS):
            pass
        log_event("delivered", producer.delivered)
    log_event("closed", producer.position)


def call_ignoring_missing_bank(call: Callable[..., None], *arguments: Any, **options: Any) -> bool:
    """Returns False if a restarted service refuses a replay because it has not received the second bank again."""
    try:
        call(*arguments, **options)
    except persist.Refused as error:
        if "lacks" not in str(error):
            raise
        return False
    return True


def consume(log_event: LogEvent, rng: random.Random, copy: bool = True, **options: Any) -> None:
    """Receives until the service shuts down."""
    if bounds := options.pop("transform_range", None):
        options["transforms"] = range(*bounds)
    reduction = REDUCTIONS.get(options.pop("reduction", ""))
    with Consumer(connect_timeout=TIMEOUT_SECONDS, reduction=reduction, **options) as consumer:
        log_event("joined", consumer.id, consumer.transport)
        while True:
            try:
                block = consumer.receive(TIMEOUT_SECONDS, copy=copy)
            except persist.Gap as gap:
                log_event("gap", gap.producer, gap.first, gap.count)
                continue
            except persist.Closed:
                return
            if not copy and rng.random() < 0.01:
                time.sleep(0.003)  # exposes a service that overwrites a borrowed block
            if len(block):
                is_correct = is_block_correct(block, options.get("transforms"), reduction)
                log_event("block", block.producer, block.first, len(block), block.missed, is_correct)
            for window in block.result.windows if reduction is HISTOGRAM else ():
                span = window.start_position, window.particle_count
                log_event(
                    "window", block.producer, *span, window.is_complete, is_window_correct(block, window)
                )


def main(role: str, log_path: str, seed: str, options: str) -> None:
    descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)

    def log_event(*fields: object) -> None:
        # Unbuffered, so that SIGKILL loses no event. The monotonic clock is the same in every process.
        os.write(descriptor, json.dumps([time.monotonic(), *fields]).encode() + b"\n")

    if role == "producer":
        produce(log_event, random.Random(seed), **json.loads(options))
    else:
        on_lag = "drop" if role == "viewer" else "block"
        consume(log_event, random.Random(seed), on_lag=on_lag, **json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
