"""Flower Grids of simulated nodes."""

from collections.abc import Iterable
from concurrent.futures import Executor
from itertools import count

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore.run import Run

from surlon_server.link.grid_base import PollingGrid, set_message_id

_FIRST_NODE = 2
"""Node 1 is the SuperLink."""


class SimulatedGrid(PollingGrid):
    """Node `i` finds `partition-id` = `i` in its context, as under Flower's own simulation engine."""

    def __init__(self, nodes: int) -> None:
        super().__init__(Run.create_empty(run_id=1))
        self._contexts = {
            node: Context(1, node, {"partition-id": index, "num-partitions": nodes}, RecordDict(), {})
            for index, node in enumerate(range(_FIRST_NODE, _FIRST_NODE + nodes))
        }
        self._ids = map(str, count())
        self._queued: dict[str, Message] = {}

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(next(self._ids))
            set_message_id(message, ids[-1])
            self._queued[ids[-1]] = message
        return ids

    def _take(self, message_ids: Iterable[str]) -> list[tuple[Message, Context]]:
        messages = [self._queued.pop(message_id) for message_id in message_ids]
        return [(message, self._contexts[message.metadata.dst_node_id]) for message in messages]


class InProcessGrid(SimulatedGrid):
    """It hands real messages to a ClientApp. They hold only text and bytes, so the two ends share no state."""

    def __init__(self, app: ClientApp, nodes: int, pool: Executor | None = None) -> None:
        """With a `pool`, the nodes answer side by side."""
        super().__init__(nodes)
        self._app, self._map = app, pool.map if pool else map

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return list(self._map(lambda task: self._app(*task), self._take(message_ids)))


def partition_of(context: Context) -> int:
    return int(context.node_config["partition-id"])
