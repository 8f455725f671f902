"""All that is used of the inside of Flower's Ray engine."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Event
from typing import Any

import ray
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce.backend import raybackend
from flwr.serverapp import Grid
from flwr.simulation.ray_transport.ray_actor import ClientAppActor
from flwr.superlink.grid import InMemoryGrid
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from surlon.core.errors import RunError, UserError
from surlon_sim.grid import SimulatedGrid, partition_of
from surlon_sim.scale_out.allocation import Allocation
from surlon_sim.scale_out.session import ray_session

_RESTARTS = 3
_ERRORS = {kind.exit_code: kind for kind in (UserError, RunError)}


class RayGrid(SimulatedGrid):
    """Sends all of a node's messages to one of Flower's actors.

    Flower's own pool gives a message to any idle actor, so that each ends up holding every site, and it looks for
    messages only ten times a second.
    """

    def __init__(self, homes: Sequence[tuple[Any, Callable[[], ClientApp]]]) -> None:
        """Each node's actor, and a function that travels with every message and finds the app there."""
        super().__init__(len(homes))
        self._homes = homes

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        calls = []
        for message, context in self._take(message_ids):
            actor, load_app = self._homes[partition_of(context)]
            calls.append(actor.run.remote(partial(_reporting, load_app), message, "", context))
        replies = [reply for _, reply, _ in ray.get(calls)]
        for reply in replies:
            if reply.has_error():
                raise _ERRORS[reply.error.code](reply.error.reason)
        return replies


def _reporting(load_app: Callable[[], ClientApp]) -> Callable[[Message, Context], Message]:
    """The app, with its errors as replies. The actor would keep an error's text and lose its kind."""

    def reply(message: Message, context: Context) -> Message:
        try:
            return load_app()(message, context)
        except (UserError, RunError) as error:
            return Message(Error(error.exit_code, str(error)), reply_to=message)

    return reply


@contextmanager
def flower_actors(allocation: Allocation) -> Iterator[list[Any]]:
    """One that dies is started again, and gets the messages that it had not answered."""
    # Reserved all at once, or two runs on a busy cluster could each hold some and wait for the other's.
    group = placement_group([{"CPU": allocation.cpus, "GPU": allocation.gpus}] * allocation.workers)
    try:
        actor = ClientAppActor.options(  # type: ignore[attr-defined]
            num_cpus=allocation.cpus,
            num_gpus=allocation.gpus,
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
        )
        yield [actor.remote() for _ in range(allocation.workers)]
    finally:
        remove_placement_group(group)


class _PrivateBackend(raybackend.RayBackend):
    """The backend of `flwr run`, on a Ray that is started as `--engine ray` starts it."""

    started = Event()

    def init_ray(self, backend_config: Any) -> None:
        self._session = ExitStack()
        try:
            self._session.enter_context(
                ray_session(os.environ.get("RAY_ADDRESS") or None, **backend_config["init_args"])
            )
        finally:
            self.started.set()

    def terminate(self) -> None:
        with self._session:
            super().terminate()


def keep_flwr_run_private() -> None:
    """Flower loads an app before it starts Ray, and has no setting for how it does that."""
    raybackend.RayBackend = _PrivateBackend  # type: ignore[misc]


def simulated_nodes(grid: Grid) -> int:
    """How many nodes `flwr run` simulates. It starts the ServerApp before them, so this waits."""
    if not isinstance(grid, InMemoryGrid):
        raise UserError("This app is a simulation. Real sites take part through `surlon server run`.")
    _PrivateBackend.started.wait()
    return len(list(grid.get_node_ids()))
