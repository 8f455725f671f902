"""Flower's SuperLink, cut down to the five calls that a site makes. `server start` runs it as a process of its own."""

import asyncio
import logging
import os
import socket
import sys
import time
from base64 import b64decode, b64encode
from typing import Any

import anyio.to_thread
import uvicorn
import uvloop
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, TIMESTAMP_HEADER
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PullMessagesResponse, PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from flwr.superlink.main import create_app
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from surlon.core.files import stamp
from surlon.protocol.messages import HOLD_SECONDS, MAX_HTTP_BYTES
from surlon.protocol.roster import REVOKED
from surlon_server.folder import ServerFolder
from surlon_server.link.state import LinkState
from surlon_server.transport import poll_interval

_CALLS = {
    f"/v1/fleet/{call}"
    for call in ("activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages")
}
_MAX_UNAUTHENTICATED_BYTES = 2**20
_HANG_UP = "surlon.hang_up"


class _RequestFilter:
    """Stands before Flower, which reads a whole request before it checks who sent it."""

    def __init__(self, app: ASGIApp, state: LinkState, folder: ServerFolder) -> None:
        self._app, self._state, self._folder = app, state, folder
        self._synced: tuple[int, ...] | None = None
        self._revoked: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (current := stamp(self._folder.federation_file)) != self._synced:
            await run_in_threadpool(self._state.sync_nodes)
            self._revoked = {b64encode(site.node_pem).decode() for site in self._folder.federation().revoked}
            self._synced = current
        # Flower's layers wrap `receive`. Once they have read the body, the plain one returns only on a hang-up.
        scope[_HANG_UP] = receive
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if scope["path"] not in _CALLS:
            return _refuse(403, "Only the calls of a surlon site are served.")
        if headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER) in self._revoked:
            return _refuse(410, REVOKED)
        if "content-length" not in headers:
            return _refuse(411, "A call must state its length.")
        if (length := int(headers["content-length"])) > MAX_HTTP_BYTES:
            return _refuse(413, "The message is over the size limit.")
        if length > _MAX_UNAUTHENTICATED_BYTES and not self._signed_by_a_site(headers):
            return _refuse(401, "Only an enrolled site may send a large message.")
        return None

    def _signed_by_a_site(self, headers: Headers) -> bool:
        try:
            key = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
            return self._state.get_node_id_by_public_key(key) is not None and verify_signature(
                bytes_to_public_key(key),
                headers[TIMESTAMP_HEADER].encode(),
                b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER]),
            )
        except (KeyError, ValueError):
            return False


class _FleetMiddleware:
    """Stands between Flower's authentication and its handlers, and mends three of their habits.

    A call for messages is held until there is one, where Flower would have the site poll. A site's lease ends when it
    hangs up or comes back, where Flower would wait for it to lapse. And a site may push nothing but its own reply,
    where Flower would take a message in anyone's name.
    """

    def __init__(self, app: ASGIApp, state: LinkState) -> None:
        self._app, self._state = app, state
        self._held: dict[int, asyncio.Future[bool]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._last_traffic = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call: Any = scope.get("state", {}).get("protobuf_request")
        respond = self._app
        if isinstance(call, PullMessagesRequest):
            if not await self._hold(call.node.node_id, scope[_HANG_UP]):
                scope["state"]["protobuf_response"], respond = PullMessagesResponse(), Response()
        elif isinstance(call, PushMessagesRequest):
            self._last_traffic = time.monotonic()
            if not _is_own_reply(call):
                respond = _refuse(403, "A site may send only its own reply.")
        elif isinstance(call, ActivateNodeRequest) and call.heartbeat_interval >= HEARTBEAT_MIN_INTERVAL:
            self._release(self._state.get_node_id_by_public_key(call.public_key) or 0, False)
        await respond(scope, receive, send)

    async def _hold(self, node: int, hang_up: Receive) -> bool:
        """Whether a message came for `node` in time. An older call may be on a dead connection, so it is let go."""
        self._release(node, False)
        held = self._held[node] = asyncio.get_running_loop().create_future()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        gone = asyncio.ensure_future(hang_up())
        await asyncio.wait([held, gone], timeout=HOLD_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        has_gone = not gone.cancel()
        if not held.done():
            self._release(node, False)
            if has_gone:
                await run_in_threadpool(self._state.deactivate_node, node)
        return held.result()

    async def _watch(self) -> None:
        while self._held:
            for node in self._state.nodes_with_messages() & self._held.keys():
                self._release(node, True)
                self._last_traffic = time.monotonic()
            await asyncio.sleep(poll_interval(time.monotonic() - self._last_traffic))

    def _release(self, node: int, has_message: bool) -> None:
        if held := self._held.pop(node, None):
            held.set_result(has_message)


def _is_own_reply(call: PushMessagesRequest) -> bool:
    if len(call.messages_list) != 1 or len(call.message_object_trees) != 1:
        return False
    message = call.messages_list[0]
    return (
        message.metadata.src_node_id == call.node.node_id
        and bool(message.metadata.reply_to_message_id)
        and not message.HasField("error")
        and not call.message_object_trees[0].children
    )


def _refuse(status: int, reason: str) -> Response:
    return JSONResponse({"detail": reason}, status)


async def _serve(folder: ServerFolder, listener: socket.socket) -> None:
    os.environ.pop("FLWR_DATABASE", None)
    app = create_app()
    app.state.enable_supernode_auth = True
    state = app.state.linkstate_factory.state_instance = LinkState(folder)
    # Each layer costs time on every call. These serve only the control API and paid-for event logs.
    flower = [
        m for m in app.user_middleware if not getattr(m.cls, "__name__", "").startswith(("Control", "FleetEvent"))
    ]
    app.user_middleware = [Middleware(_RequestFilter, state, folder), *flower, Middleware(_FleetMiddleware, state)]
    # SQLite has one writer, and a second thread would only sleep in its busy handler.
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_keep_alive=300,
        timeout_graceful_shutdown=HOLD_SECONDS + 1,
    )
    await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    # `surlon site test` succeeds by being refused this call, and a site that is not enrolled repeats it without end.
    logging.getLogger("flwr").addFilter(lambda record: "[/v1/fleet/activate-node][ApiError" not in record.getMessage())
    uvloop.run(_serve(ServerFolder(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))))
