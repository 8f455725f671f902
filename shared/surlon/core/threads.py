"""Threads, for work that NumPy and Arrow do outside Python's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

ROWS_WORTH_A_THREAD = 10_000
"""On shorter arrays, threads mostly wait for each other."""
_MOST_THREADS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def side_by_side(job: Callable[[Item], Result], items: Sequence[Item], rows: int) -> list[Result]:
    """`job` of each item, in order. `rows` is the length of the arrays that one job works on."""
    threads = min(cores(), len(items), _MOST_THREADS)
    if threads < 2 or rows < ROWS_WORTH_A_THREAD:
        return list(map(job, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(job, items))
