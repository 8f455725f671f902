"""A Flower Grid on the SuperLink's own state, so that neither its control API nor its runtime API need be served."""

import secrets
import time
from collections.abc import Iterable

from flwr.app import Message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, NOOP_FLWR_AID, Status
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.constant import NOOP_FEDERATION_ID, NodeStatus, TaskType
from flwr.supercore.run import Run

from surlon_server.folder import ServerFolder
from surlon_server.link.grid_base import PollingGrid, set_message_id
from surlon_server.link.state import LinkState


class LinkGrid(PollingGrid):
    def __init__(self, folder: ServerFolder) -> None:
        self._state = LinkState(folder)
        self.sites = self._state.sync_nodes()
        """The node of every enrolled site."""
        self._renewed = time.monotonic()
        super().__init__(self._begin_run())

    def get_nodes(self) -> list[NodeInfo]:
        return list(self._state.get_node_info(statuses=[NodeStatus.ONLINE]))

    def get_node_ids(self) -> list[int]:
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._keep_run_alive()
        messages = list(messages)
        for message in messages:
            set_message_id(message, secrets.token_hex(32))
            message.metadata.__dict__["_run_id"] = self.run.run_id
        self._state.post(self.run.run_id, messages)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._keep_run_alive()
        return self._state.take_replies(message_ids)

    def close(self) -> None:
        self._state.stop_run(self.run.run_id)
        self._state.close()

    def _begin_run(self) -> Run:
        state = self._state
        # A run whose process was killed has expired, but its messages are still there.
        for run in state.get_run_info(statuses=[Status.FINISHED]):
            state.forget_run(run.run_id)
        run_id = state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP)
        (run,) = state.get_run_info(run_ids=[run_id])
        state.claim_task(run.primary_task_id or 0)
        state.activate_task(run.primary_task_id or 0)
        return run

    def _keep_run_alive(self) -> None:
        """Flower ends a run after a silent minute. Sites know nothing of its runs, so a new one serves as well."""
        if time.monotonic() - self._renewed > HEARTBEAT_MIN_INTERVAL:
            if not self._state.acknowledge_task_heartbeat(self.run.primary_task_id or 0):
                self.set_run(self._begin_run())
            self._renewed = time.monotonic()
