"""The adapter to Flower's fleet API. A site touches Flower's internals nowhere else.

It makes five calls, all outward. It has none that fetches code.
"""

import secrets
import socket
import ssl
from base64 import b64encode
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any, TypeVar

import httpx
from flwr.app import Message, RecordDict
from flwr.app.message.message import make_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto import fleet_pb2 as calls
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest, SendNodeHeartbeatResponse
from flwr.proto.message_pb2 import Message as WireMessage
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import sign_message
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Protobuf

from surlon.core.errors import UserError
from surlon.protocol.messages import HOLD_SECONDS, MAX_HTTP_BYTES, MESSAGE_TYPE
from surlon.protocol.roster import REVOKED
from surlon.service.tls import trusting
from surlon_client.folder import SiteFolder

Response = TypeVar("Response", bound=Protobuf)
_TIMEOUT = httpx.Timeout(HOLD_SECONDS + 15, connect=10)


class Stage(StrEnum):
    """What a call must get past, in order."""

    DNS = "DNS"
    CONNECTION = "connection"
    PROXY = "proxy"
    TLS = "TLS"
    SUPERLINK = "SuperLink"
    CLOCK = "clock"
    ENROLMENT = "enrolment"


class LinkProblem(Exception):
    def __init__(self, stage: Stage, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.stage, self.status = stage, status


class Revoked(LinkProblem):
    """The one problem that no waiting mends. Flower's own refusals have passing causes too, so it is never inferred."""


class Fleet:
    """May be used from several threads, each of which then has a connection of its own."""

    def __init__(self, folder: SiteFolder) -> None:
        federation, network = folder.federation(), folder.settings().network
        self.address = federation.address
        self.proxy = httpx.Proxy(network.proxy) if network.proxy else None
        self.node = 0
        self.clock_ahead = 0.0
        """Seconds by which this clock was ahead of the coordinator's at the last call, give or take one."""
        self.certificate_expiry: datetime | None = None
        """Of the certificate that was shown at the last call to connect, or the last heartbeat."""
        self._folder = folder
        self._keys = [(keys.node, keys.public("site").node_pem) for keys in folder.keys().newest_first]
        self._key = self._keys[0]
        trusted = trusting(federation.ca)
        if network.ca_bundle:
            try:
                trusted.load_verify_locations(network.ca_bundle)
            except OSError as error:
                raise UserError(f"{folder.settings_file}, network.ca_bundle: {network.ca_bundle}: {error}.") from error
            if self.proxy and self.proxy.url.scheme == "https":
                self.proxy.ssl_context = trusted
        self._client = httpx.Client(
            base_url=f"https://{self.address}/v1/fleet/",
            verify=trusted,
            proxy=self.proxy,
            # Only site.toml says where connections go, whatever proxy the environment names.
            trust_env=False,
            timeout=_TIMEOUT,
            limits=httpx.Limits(keepalive_expiry=60),
        )

    def close(self) -> None:
        self._client.close()

    def probe(self) -> None:
        """Get past every stage and change nothing: Flower looks the key up before it rejects an interval of 0."""
        try:
            self._activate(0)
        except LinkProblem as problem:
            if problem.status != httpx.codes.BAD_REQUEST:
                raise

    def connect(self) -> None:
        self.node = self._activate(HEARTBEAT_MIN_INTERVAL)

    def disconnect(self) -> None:
        self._call("deactivate-node", calls.DeactivateNodeRequest(node_id=self.node), calls.DeactivateNodeResponse, 2)

    def heartbeat(self) -> None:
        call = SendNodeHeartbeatRequest(node=Node(node_id=self.node), heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        self._call("send-node-heartbeat", call, SendNodeHeartbeatResponse)

    def pull(self) -> Message | None:
        """The next message, or None after some seconds without one."""
        call = calls.PullMessagesRequest(node=Node(node_id=self.node))
        messages = self._call("pull-messages", call, calls.PullMessagesResponse).messages_list
        return _readable(messages[0]) if messages else None

    def push(self, reply: Message) -> None:
        """The content travels inline, so a reply is one call. Flower's own node makes one for each of its objects."""
        wire = message_to_proto(reply)
        wire.metadata.message_id = secrets.token_hex(32)
        call = calls.PushMessagesRequest(
            node=Node(node_id=self.node),
            messages_list=[wire],
            message_object_trees=[ObjectTree(object_id=wire.metadata.message_id)],
        )
        self._call("push-messages", call, calls.PushMessagesResponse)

    def _activate(self, interval: float) -> int:
        """Until the coordinator has enrolled renewed keys, it knows the site by earlier ones."""
        refusals = []
        for self._key in self._keys:  # noqa: B020
            call = calls.ActivateNodeRequest(public_key=self._key[1], heartbeat_interval=interval)
            try:
                return self._call("activate-node", call, calls.ActivateNodeResponse).node_id
            except LinkProblem as problem:
                if problem.stage is not Stage.ENROLMENT:
                    raise
                refusals.append(problem)
        raise refusals[0]

    def _call(self, path: str, call: Protobuf, kind: type[Response], timeout: Any = _TIMEOUT) -> Response:
        sent, (key, public) = datetime.now(UTC), self._key
        headers = {
            "content-type": PROTOBUF_MEDIA_TYPE,
            "accept-encoding": "identity",
            TIMESTAMP_HEADER: sent.isoformat(),
            FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public).decode(),
            FLEET_HTTP_SIGNATURE_HEADER: b64encode(sign_message(key, sent.isoformat().encode())).decode(),
        }
        try:
            content = call.SerializeToString()
            with self._client.stream("POST", path, content=content, headers=headers, timeout=timeout) as response:
                self._compare_clocks(sent, response)
                if path in ("activate-node", "send-node-heartbeat"):
                    self.certificate_expiry = _certificate_expiry(response)
                body = bytearray()
                for part in response.iter_raw():
                    body += part
                    if len(body) > MAX_HTTP_BYTES:
                        raise LinkProblem(Stage.SUPERLINK, f"{self.address} sent a message over the size limit.")
        except httpx.TransportError as error:
            raise self._transport_problem(error) from error
        except RuntimeError as error:
            if not self._client.is_closed:
                raise
            raise LinkProblem(Stage.CONNECTION, "The connection was closed, for new settings or keys.") from error
        if response.status_code != httpx.codes.OK:
            raise self._status_problem(path, response.status_code, bytes(body))
        try:
            return kind.FromString(bytes(body))
        except DecodeError as error:
            raise LinkProblem(Stage.SUPERLINK, f"{self.address} does not answer as a SuperLink does.") from error

    def _compare_clocks(self, sent: datetime, response: httpx.Response) -> None:
        """The coordinator read its clock at some moment during the call, and a freeze can make a call long."""
        try:
            theirs = parsedate_to_datetime(response.headers.get("date", "")).timestamp() + 0.5
            self.clock_ahead = max(sent.timestamp() - theirs, min(datetime.now(UTC).timestamp() - theirs, 0))
        except ValueError:
            self.clock_ahead = 0.0

    def _status_problem(self, path: str, status: int, body: bytes) -> LinkProblem:
        if status == httpx.codes.GONE and REVOKED.encode() in body:
            text = (
                f"This site has been revoked at {self.address}. To come back, run `surlon site renew-keys "
                f"{self._folder.path}`, which keeps its privacy ledger, and have the new request enrolled."
            )
            return Revoked(Stage.ENROLMENT, text, status)
        if (
            status == httpx.codes.UNAUTHORIZED
            and not -TIMESTAMP_TOLERANCE < self.clock_ahead < SYSTEM_TIME_TOLERANCE - 1
        ):
            side = "ahead of" if self.clock_ahead > 0 else "behind"
            text = (
                f"This machine's clock is {abs(self.clock_ahead):.0f} s {side} the coordinator's, and Flower refuses "
                f"one that is over {SYSTEM_TIME_TOLERANCE} s fast or {TIMESTAMP_TOLERANCE} s slow. Set both by NTP."
            )
            return LinkProblem(Stage.CLOCK, text, status)
        if path == "activate-node" and status == httpx.codes.PRECONDITION_FAILED:
            text = (
                f"{self.address} does not know this site's key: it is not enrolled. "
                f"Send {self._folder.request_file} to the coordinator, for `surlon server enrol`."
            )
            return LinkProblem(Stage.ENROLMENT, text, status)
        hint = " The coordinator's SuperLink is not running." if status >= httpx.codes.BAD_GATEWAY else ""
        return LinkProblem(Stage.SUPERLINK, f"{self.address} answered {path} with HTTP status {status}.{hint}", status)

    def _transport_problem(self, error: httpx.TransportError) -> LinkProblem:
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)
        first_hop = f"the proxy {self.proxy.url.netloc.decode()}" if self.proxy else self.address
        for cause in causes:
            if isinstance(cause, socket.gaierror):
                return LinkProblem(
                    Stage.DNS, f"The name of {first_hop} does not resolve. Check it, and the DNS server."
                )
            if isinstance(cause, httpx.ProxyError):
                text = f"The proxy does not connect to {self.address}: {cause}. Check its rules and your password."
                return LinkProblem(Stage.PROXY, text)
            if isinstance(cause, ssl.SSLCertVerificationError):
                text = (
                    f"The TLS certificate of {self.address} is refused: {cause.verify_message}. Join with the current "
                    "federation.json and check the clock. If a proxy inspects TLS, set [network] ca_bundle."
                )
                return LinkProblem(Stage.TLS, text)
        text = (
            f"The connection to {first_hop} failed ({error or type(error).__name__}). Check that `surlon server start` "
            "runs, and that the firewall or [network] proxy lets this machine out."
        )
        return LinkProblem(Stage.CONNECTION, text)


def _certificate_expiry(response: httpx.Response) -> datetime | None:
    """None if another thread has just closed the connection."""
    tls = response.extensions["network_stream"].get_extra_info("ssl_object")
    return tls and datetime.fromtimestamp(ssl.cert_time_to_seconds(tls.getpeercert()["notAfter"]), UTC)


def _readable(wire: WireMessage) -> Message:
    """What cannot be read goes on with no content, so that the gate refuses it and writes it in the audit log."""
    if wire.metadata.message_type == MESSAGE_TYPE and not wire.HasField("error"):
        try:
            return message_from_proto(wire)
        except (ValueError, TypeError):
            pass
    wire.metadata.message_type = MESSAGE_TYPE
    return make_message(metadata_from_proto(wire.metadata), RecordDict())
