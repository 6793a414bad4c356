"""Map a function over items, on threads where they pay."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from atprompt.machine import usable_cores

TRIED = 4  # items that the calling thread does first
SLOW = 250e-6  # seconds an item. Below this, threads lose more to the interpreter's lock than they gain.
TASK = 64  # items in a task, at most


def usual_workers() -> int:
    return min(usable_cores(), 16)


def spread[T](function: Callable[[Any], T], items: Sequence[Any], workers: int) -> Iterator[T]:
    """Results in order. Large files and slow disks get `workers` threads; small files in memory get none."""
    times = []
    for item in items[:TRIED]:
        start = time.perf_counter()
        result = function(item)
        times.append(time.perf_counter() - start)
        yield result
    rest = items[TRIED:]
    if workers < 2 or not len(rest) or sorted(times)[1] < SLOW:
        yield from map(function, rest)
        return
    size = max(1, min(TASK, len(rest) // (2 * workers)))
    with ThreadPoolExecutor(workers) as pool:
        for results in pool.map(
            lambda start: list(map(function, rest[start : start + size])), range(0, len(rest), size)
        ):
            yield from results
