"""Takes requests to every site over a Flower Grid, and brings back their replies."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from surlon.core.bundle import Bundle
from surlon.core.errors import RunError
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.messages import MESSAGE_TYPE, RECORDS, Greeting, Header, Reply, Request, Terms
from surlon.study.hashing import settings_digest
from surlon.study.schema import Study

Body = TypeVar("Body", bound=Bundle)


def poll_interval(waited: float) -> float:
    """Seconds until the next look. It adds a fiftieth to a wait, and keeps an idle process idle."""
    return min(max(waited / 50, 0.001), 0.1)


class Transport:
    """For a grid that loses nothing. `RetryingTransport` is for real links."""

    def __init__(self, grid: Grid, nodes: Mapping[str, int]) -> None:
        self.grid = grid
        self.nodes = dict(nodes)

    def exchange(self, request: Request) -> Iterator[tuple[str, Reply]]:
        """Each site's name and reply, as they arrive."""
        return ((site, reply) for site, (reply,) in self.round_trip([request]))

    def round_trip(self, requests: Sequence[Request]) -> Iterator[tuple[str, list[Reply]]]:
        """`exchange` for several requests, which travel in one message."""
        records = zip(RECORDS[: len(requests)], requests, strict=True)
        content = RecordDict({name: ConfigRecord(dict(request.fields())) for name, request in records})
        missing, began = set(self.nodes), time.monotonic()
        sent = self._post(content, self.nodes)
        while True:
            for message in self.grid.pull_messages(list(sent)):
                site = sent.pop(message.metadata.reply_to_message_id)
                if site in missing:
                    missing.remove(site)
                    yield site, [_read(site, message, name) for name in content]
            if not missing:
                return
            waited = time.monotonic() - began
            if lost := self._lost(missing, waited):
                sent |= self._post(content, lost)
            time.sleep(poll_interval(waited))

    def greet(self, study: Study, terms: Terms | None = None) -> Iterator[tuple[str, Greeting | Code]]:
        """Each site's greeting or refusal, as they arrive. Without `terms`, it belongs to no run."""
        header = Header(terms=terms or Terms.before_a_run(study), kind="greet")
        for site, reply in self.exchange(Request(header, settings_digest(study))):
            yield site, body_of(site, reply, Greeting) if reply.code in (Code.OK, Code.WITHHELD) else reply.code

    def _post(self, content: RecordDict, sites: Collection[str]) -> dict[str, str]:
        messages = [Message(content, self.nodes[site], MESSAGE_TYPE) for site in sites]
        return dict(zip(self.grid.push_messages(messages), sites, strict=True))

    def _lost(self, missing: set[str], waited: float) -> list[str]:
        """The sites that must be sent the request again."""
        return []


def body_of(site: str, reply: Reply, kind: type[Body]) -> Body:
    try:
        return kind.unpack(reply.description, reply.blob)
    except ValueError as error:
        raise RunError(f"The reply of site {site} is refused: it is no valid {kind.__name__}.") from error


def _read(site: str, message: Message, record: str) -> Reply:
    if message.has_error():
        raise RunError(f"Site {site} failed: {message.error.reason}")
    try:
        return Reply.parse(message.content.get(record) or {})
    except Refusal as refusal:
        raise RunError(f"The reply of site {site} is refused: {refusal}") from refusal
