"""Large simulated sites answer side by side, each on a thread."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from surlon.core.threads import ROWS_WORTH_A_THREAD
from surlon.data.cohort.records import Records
from surlon.study.schema import Study


@contextmanager
def site_threads(study: Study, sites: Mapping[str, Records], device: str) -> Iterator[Executor | None]:
    """A pool that shares out torch's threads, or None if the sites are to take turns.

    They do with a network, whose dropout draws on one generator for the whole process.
    """
    cores, patients = torch.get_num_threads(), sum(map(len, sites.values()))
    threads = min(cores, len(sites))
    if threads < 2 or patients < ROWS_WORTH_A_THREAD * len(sites) or study.kind.network or device != "cpu":
        yield None
        return
    each = cores // threads
    try:
        torch.set_num_threads(each)
        with threadpool_limits(each, "blas"), ThreadPoolExecutor(threads) as pool:
            yield pool
    finally:
        torch.set_num_threads(cores)
