"""Takes one request to every site over a Flower Grid, and brings back their replies."""

import time
from collections.abc import Iterator, Mapping

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from surlon.errors import RunError
from surlon.protocol.codes import Refusal
from surlon.protocol.messages import MESSAGE_TYPE, RECORD, Reply, Request

_POLL_SECONDS = 0.005


class Courier:
    def __init__(self, grid: Grid, nodes: Mapping[str, int]) -> None:
        self.grid = grid
        self.nodes = dict(nodes)

    def exchange(self, request: Request) -> Iterator[tuple[str, Reply]]:
        """Each site's name and reply, as they arrive."""
        fields = request.fields()
        messages = [
            Message(RecordDict({RECORD: ConfigRecord(dict(fields))}), node, MESSAGE_TYPE)
            for node in self.nodes.values()
        ]
        awaited = dict(zip(self.grid.push_messages(messages), self.nodes, strict=True))
        while True:
            for message in self.grid.pull_messages(list(awaited)):
                site = awaited.pop(message.metadata.reply_to_message_id)
                yield site, _read(site, message)
            if not awaited:
                return
            time.sleep(_POLL_SECONDS)


def _read(site: str, message: Message) -> Reply:
    if message.has_error():
        raise RunError(f"Site {site} failed: {message.error.reason}")
    try:
        return Reply.parse(message.content.get(RECORD) or {})
    except Refusal as refusal:
        raise RunError(f"The reply of site {site} is refused: {refusal}") from refusal
