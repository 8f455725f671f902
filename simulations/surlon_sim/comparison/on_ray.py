"""A comparison's cells as Ray tasks, each a whole federation inside one worker."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import ray

from surlon.data.cohort.records import Records
from surlon.study.schema import Study
from surlon_sim.comparison.cells import Cell, CellResult
from surlon_sim.comparison.sources import TableSource, reading_of, variant_records
from surlon_sim.scale_out.allocation import Allocation, allocate
from surlon_sim.scale_out.engine import Ray
from surlon_sim.scale_out.session import node_resources, ray_session
from surlon_sim.scale_out.shards import Shard


@dataclass(frozen=True)
class _ShardedSource(TableSource):
    """A source that reads in this process, once for each way of reading, and gives workers what it read."""

    source: TableSource | None = None
    """None in a worker."""
    shards: dict[str, Shard] = field(default_factory=dict)

    def records(self, study: Study) -> Records:
        if self.source is None:
            return self.shards[reading_of(study)].open()
        records = self.source.records(study)
        if reading_of(study) not in self.shards:
            self.shards[reading_of(study)] = Shard.of(records)
        return records


def map_on_ray(engine: Ray, run: Callable[[Cell], CellResult], cells: Sequence[Cell]) -> Iterator[CellResult]:
    """Results as they come. The cells share one source and one device."""
    if not cells:
        return
    with ray_session(engine.cluster):
        allocation = allocate(node_resources(), len(cells), engine.workers, cells[0].device)
        task = ray.remote(_run).options(num_cpus=allocation.cpus, num_gpus=allocation.gpus)
        calls = (task.remote(run, cell, allocation) for cell in _portable(cells))
        running = list(islice(calls, allocation.workers))
        try:
            while running:
                done, running = ray.wait(running)
                running += islice(calls, 1)
                yield ray.get(done[0])
        finally:
            for call in running:
                ray.cancel(call, force=True)


def _portable(cells: Sequence[Cell]) -> Iterator[Cell]:
    """A synthetic cohort is made in the worker. Real patients are sent to it."""
    source = cells[0].source
    if not isinstance(source, TableSource):
        yield from cells
        return
    sharded = _ShardedSource(source=source)
    for cell in cells:
        variant_records(sharded, cell.study, cell.variant.applied_to(cell.study))
        yield replace(cell, source=replace(sharded, source=None))


def _run(run: Callable[[Cell], CellResult], cell: Cell, allocation: Allocation) -> CellResult:
    return run(replace(cell, device=allocation.claim_device()))
