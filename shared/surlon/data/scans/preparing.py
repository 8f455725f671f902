"""Every scan of a cohort, prepared in parallel and gathered in one memory-mapped array."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.terminal import Watcher
from surlon.core.threads import cores
from surlon.data.scans.cache import ScanCache
from surlon.data.scans.descriptors import descriptor_count
from surlon.data.scans.errors import ScanError
from surlon.data.scans.failures import failure
from surlon.data.scans.forms import strays
from surlon.data.scans.prepared import Quality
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
    descriptors: NDArray[np.float32] | None
    """(visits, descriptors), each contrast's in turn."""
    quality: NDArray[np.float64]
    """(visits, fields of `Quality`) of the first contrast, but with the worst fit and coverage of any."""
    readable: NDArray[np.bool_]
    errors: dict[int, ScanError]
    strays: dict[int, ScanError] = field(default_factory=dict)
    """Scans that did not fail, but have another form than the rest of their contrast."""

    @property
    def fit(self) -> NDArray[np.float64]:
        return self.quality[:, 0]


def prepare_scans(
    visits: Sequence[VisitFiles], contrasts: int, settings: ScanSettings, watch: Watcher
) -> PreparedScans:
    """`visits` holds each patient's together and in order of time. A scan depends on no later one."""
    starts = np.cumsum([0, *map(settings.channels, range(contrasts))]).tolist()
    shape, readable = (len(visits), starts[-1], *settings.shape), np.ones(len(visits), bool)
    quality = np.full((len(visits), len(Quality._fields)), np.nan)
    described = np.zeros((len(visits), contrasts * descriptor_count(settings)), np.float32)
    descriptors = described if described.shape[1] else None
    errors: dict[int, ScanError] = {}
    forms = np.zeros((contrasts, len(visits), 2))
    if not visits:
        return PreparedScans(np.empty(shape, np.float32), descriptors, quality, readable, errors)
    # Each worker takes the next patient from this one iterator.
    waiting = iter([list(rows) for _, rows in groupby(range(len(visits)), lambda row: visits[row].patient)])
    channel_bytes = 4 * prod(settings.shape)
    stop, done = threading.Event(), []
    try:
        cache = ScanCache()
        recipe = Recipe(settings, cache)
        with cache.scratch_file() as gathered:
            gathered.truncate(4 * prod(shape))

            def prepare_visit(series: Series, row: int) -> None:
                for contrast, path in enumerate(visits[row].paths):
                    try:
                        scan = series.prepare(path, contrast)
                    except ScanError as error:
                        errors.setdefault(row, error)
                        readable[row] = False
                        continue
                    at = (row * starts[-1] + starts[contrast]) * channel_bytes
                    os.pwrite(gathered.fileno(), scan.channels.tobytes(), at)
                    described[row].reshape(contrasts, -1)[contrast] = scan.descriptors
                    forms[contrast, row] = scan.form
                    if contrast:
                        quality[row, :2] = np.fmin(quality[row, :2], scan.quality[:2])
                    else:
                        quality[row] = scan.quality
                    if error_found := failure(path, scan.quality, settings, series.first[0] if series.first else ""):
                        errors.setdefault(row, error_found)

            def work() -> None:
                for rows in waiting:
                    series = Series(recipe)
                    for row in rows:
                        if stop.is_set():
                            return
                        has_first = series.first is not None
                        prepare_visit(series, row)
                        # A visit that is left out for its second contrast is no start for later ones either.
                        if row in errors and not has_first:
                            series = Series(recipe)
                        done.append(row)

            # Small arrays are all Python's own work, which threads only slow down.
            workers = 1 if visits[0].paths[0].endswith(".npy") else min(cores(), _MOST_WORKERS)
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
    usable = [row for row in range(len(visits)) if row not in errors]
    registered = settings.template != "none" or settings.align
    unlike = {
        usable[at]: error
        for contrast, own in enumerate(forms)
        for at, error in strays(
            own[usable], [visits[row].paths[contrast] for row in usable], registered=registered
        ).items()
    }
    return PreparedScans(arrays, descriptors, quality, readable, errors, unlike)
