"""The Flower ClientApp."""

from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from surlon.protocol.messages import MAX_BYTES, RECORDS
from surlon_client.gate import Gate


def client_app(find_gate: Callable[[Context], Gate]) -> ClientApp:
    """An app that passes each request of a message to the gate of the node that the context describes."""
    app = ClientApp()

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        gate, requests = find_gate(context), message.content if message.has_content() else RecordDict()
        replies, size = RecordDict(), 0
        for name in RECORDS[: len(requests) or 1]:
            reply = gate.handle(requests.get(name) or {})
            if (size := size + reply.size) > MAX_BYTES and replies:
                break
            replies[name] = ConfigRecord(dict(reply.fields()))
        return Message(replies, reply_to=message)

    return app
