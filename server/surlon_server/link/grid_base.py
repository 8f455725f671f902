"""What the in-process Grid and the SuperLink's Grid have in common."""

import math
import time
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity


class PollingGrid(Grid):
    """A Grid that needs only `get_node_ids`, `push_messages` and `pull_messages`."""

    def __init__(self, run: Run) -> None:
        self.set_run(run)

    def set_run(self, run: Run) -> None:
        self._run = run
        # `Message` takes its sender from here.
        TaskIdentity.run_id, TaskIdentity.node_id = run.run_id, SUPERLINK_NODE_ID
        TaskIdentity.task_id = run.primary_task_id or 0

    @property
    def run(self) -> Run:
        return self._run

    def server_context(self) -> Context:
        return Context(self._run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), {})

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        awaited, replies = set(self.push_messages(messages)), list[Message]()
        while awaited and time.monotonic() < deadline:
            replies += self.pull_messages(list(awaited))
            awaited -= {reply.metadata.reply_to_message_id for reply in replies}
            time.sleep(0.01 if awaited else 0)
        return replies


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id
