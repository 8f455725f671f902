"""Every scan of a cohort, prepared in parallel and gathered in one memory-mapped array."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.terminal import Watcher
from surlon.data.scans.cache import ScanCache
from surlon.data.scans.errors import ScanError
from surlon.data.scans.series import Recipe, Series
from surlon.study.scans import ScanSettings

STAGE = "Preparing scans"
# A worker on a 1 mm volume holds about 300 MB.
_MOST_WORKERS = 8


class VisitFiles(NamedTuple):
    patient: int
    paths: tuple[str, ...]
    """One for each contrast."""


@dataclass(frozen=True, eq=False)
class PreparedScans:
    arrays: NDArray[np.float32]
    """(visits, channels, *size)"""
    fit: NDArray[np.float64]
    readable: NDArray[np.bool_]
    errors: dict[int, ScanError]


def prepare_scans(visits: Sequence[VisitFiles], settings: ScanSettings, watch: Watcher) -> PreparedScans:
    """`visits` holds each patient's together and in order of time. A scan depends on no later one."""
    contrasts = len(visits[0].paths) if visits else 1
    shape = (len(visits), contrasts * len(settings.slices), *settings.size)
    fit, readable = np.full((len(visits), contrasts), np.nan), np.ones(len(visits), bool)
    errors: dict[int, ScanError] = {}
    if not visits:
        return PreparedScans(np.empty(shape, np.float32), np.empty(0), readable, errors)
    # Each worker takes the next patient from this one iterator.
    waiting = iter([list(rows) for _, rows in groupby(range(len(visits)), lambda row: visits[row].patient)])
    scan_bytes = 4 * prod(shape[1:]) // contrasts
    stop, done = threading.Event(), []
    try:
        cache = ScanCache()
        recipe = Recipe(settings, cache)
        with cache.scratch_file() as gathered:
            gathered.truncate(4 * prod(shape))

            def prepare_visit(series: Series, row: int) -> None:
                for contrast, path in enumerate(visits[row].paths):
                    try:
                        scan_fit, content = series.prepare(path)
                    except ScanError as error:
                        errors.setdefault(row, error)
                        readable[row] = False
                        continue
                    os.pwrite(gathered.fileno(), content, (row * contrasts + contrast) * scan_bytes)
                    fit[row, contrast] = scan_fit
                    if scan_fit < settings.min_fit:
                        errors.setdefault(row, _misfit(path, scan_fit, settings))

            def work() -> None:
                for rows in waiting:
                    series = Series(recipe)
                    for row in rows:
                        if stop.is_set():
                            return
                        prepare_visit(series, row)
                        done.append(row)

            # Small arrays are all Python's own work, which threads only slow down.
            workers = 1 if visits[0].paths[0].endswith(".npy") else _workers()
            with ThreadPoolExecutor(workers) as pool:
                jobs = {pool.submit(work) for _ in range(workers)}
                try:
                    while jobs:
                        finished, jobs = wait(jobs, timeout=0.2)
                        for job in finished:
                            job.result()
                        watch(STAGE, len(done), len(visits))
                finally:
                    stop.set()
            arrays = np.memmap(gathered, np.float32, "c", shape=shape)
        cache.trim()
    except OSError as error:
        raise UserError(
            f"the cache of scans cannot be written ({error}). Free some space, or point SURLON_CACHE to another folder."
        ) from error
    return PreparedScans(arrays, np.fmin.reduce(fit, axis=1), readable, errors)


def _workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS)


def _misfit(path: str, fit: float, settings: ScanSettings) -> ScanError:
    return ScanError(
        path,
        "could not be registered",
        f": its fit is {fit:.2f}, below [scans] min_fit = {settings.min_fit:g}. `surlon check` shows it. Replace it or "
        'take it off the table. For scans that are not of the head, set [scans] template = "none", and to take '
        "them as they lie, align = false.",
    )
