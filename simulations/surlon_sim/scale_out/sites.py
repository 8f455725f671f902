"""A federation whose sites live in Ray workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeVar

import ray
from flwr.clientapp import ClientApp

from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.records import Records
from surlon.estimation.checkpoint import Checkpoint
from surlon.study.schema import Study
from surlon_client.app import client_app
from surlon_server.federation import Federation
from surlon_sim.grid import partition_of
from surlon_sim.in_process import coordinate, simulated_gates, simulated_terms
from surlon_sim.scale_out.allocation import Allocation, allocate, balance
from surlon_sim.scale_out.engine import Ray
from surlon_sim.scale_out.flower import RayGrid, flower_actors
from surlon_sim.scale_out.session import node_resources, ray_session
from surlon_sim.scale_out.shards import Shard

T = TypeVar("T")


@dataclass(frozen=True)
class _Host:
    """What one worker needs to answer for its sites."""

    study: Study
    roster: list[str]
    shards: dict[str, Shard]
    run: str
    allocation: Allocation


@lru_cache(maxsize=1)
def _hosted_app(stored: "ray.ObjectRef[_Host]") -> ClientApp:
    """Built at a worker's first message, so its gates stay warm and a message carries only a reference."""
    host = ray.get(stored)
    sites = {name: shard.open() for name, shard in host.shards.items()}
    gates = simulated_gates(host.study, host.roster, sites, host.run, host.allocation.claim_device())
    return client_app(lambda context: gates[partition_of(context)])


def federate_on_ray(
    engine: Ray,
    study: Study,
    sites: Mapping[str, Records],
    job: Callable[[Federation, Checkpoint], T],
    *,
    device: str = "cpu",
    watch: Watcher = unwatched,
) -> T:
    """What `federate` returns. The ServerApp, and so `job`, runs in this process."""
    roster, terms = list(sites), simulated_terms(study, sites)
    watch("Starting Ray", 0, 1)
    with ray_session(engine.cluster):
        allocation = allocate(node_resources(), len(sites), engine.workers, device)
        worker_of = balance([len(records.visit_time) for records in sites.values()], allocation.workers)
        hosts = [_Host(study, roster, {}, terms.run, allocation) for _ in range(allocation.workers)]
        for name, worker in zip(roster, worker_of, strict=True):
            hosts[worker].shards[name] = Shard.of(sites[name])
        watch(f"Waiting for Ray's workers ({allocation.workers})", 0, 1)
        apps = [partial(_hosted_app, ray.put(host)) for host in hosts]
        with flower_actors(allocation) as actors:
            grid = RayGrid([(actors[worker], apps[worker]) for worker in worker_of])
            return coordinate(study, terms, grid, grid.server_context(), job)
