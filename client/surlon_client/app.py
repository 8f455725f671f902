"""The Flower ClientApp."""

from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from surlon.protocol.messages import RECORD
from surlon_client.gate import Gate


def client_app(find_gate: Callable[[Context], Gate]) -> ClientApp:
    """An app that passes every message to the gate of the node that the context describes."""
    app = ClientApp()

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        fields = message.content.get(RECORD) if message.has_content() else None
        reply = find_gate(context).handle(fields or {})
        return Message(RecordDict({RECORD: ConfigRecord(dict(reply.fields()))}), reply_to=message)

    return app
