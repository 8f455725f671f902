"""Ways to run many cells."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing import get_context

import torch

from surlon_sim.comparison.cells import Cell, CellResult

CellMap = Callable[[Callable[[Cell], CellResult], Sequence[Cell]], Iterable[CellResult]]
"""Like `map`, which is one. Results may come in any order, and each is stored as it comes."""


@dataclass(frozen=True)
class InProcesses:
    workers: int

    def __call__(self, run: Callable[[Cell], CellResult], cells: Sequence[Cell]) -> Iterator[CellResult]:
        threads = max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // self.workers))
        # A forked process cannot use CUDA.
        pool = ProcessPoolExecutor(self.workers, get_context("spawn"), torch.set_num_threads, (threads,))
        try:
            for job in as_completed([pool.submit(run, cell) for cell in cells]):
                yield job.result()
        finally:
            pool.shutdown(cancel_futures=True)


def cell_map(workers: int) -> CellMap:
    return InProcesses(workers) if workers > 1 else map
