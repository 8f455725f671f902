"""The SuperLink's SQLite state, which `server start` and `server run` both open."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import quote

from flwr.app import Message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, Status
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import utils as rows
from flwr.server.superlink.linkstate.sql_linkstate import SqlLinkState
from flwr.server.utils.validator import validate_message
from flwr.supercore.constant import NodeStatus
from flwr.supercore.date import now
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.run import RunStatus
from flwr.supercore.utils import int64_to_uint64, uint64_to_int64
from flwr.superlink.federation import NoOpFederationManager
from sqlalchemy.pool import QueuePool

from surlon.core.files import locked
from surlon_server.folder import ServerFolder

_IDS = ["run_id", "src_node_id", "dst_node_id"]
_UNDELIVERED = "FROM message_ins WHERE delivered_at = '' AND created_at + ttl > ?"


class _NoObjects(InMemoryObjectStore):
    def get_object_tree(self, object_id: str) -> ObjectTree:
        return ObjectTree(object_id=object_id)


class LinkState(SqlLinkState):
    """Flower's state in Flower's tables, with plain SQL on the path of a message.

    Flower splits a message into a tree of objects, each a call of its own, and keeps books on every one through an
    ORM. That took most of a round trip. Here a message carries its content inline, and is one row.
    """

    def __init__(self, folder: ServerFolder) -> None:
        super().__init__(
            "sqlite:///" + quote(str(folder.link_database.resolve())), NoOpFederationManager(), _NoObjects()
        )
        self._folder = folder
        # Nothing here outlasts a release, so the tables are made directly, as Flower does in memory. Its migrations
        # are slow, and look for their scripts in a list of paths that is split at spaces.
        self._is_in_memory_sqlite = True
        with locked(folder.state):
            self.initialize(poolclass=QueuePool)

    def close(self) -> None:
        assert self._engine is not None
        self._engine.dispose()

    def sync_nodes(self) -> dict[str, int]:
        """Make the nodes the sites in federation.json, and return each site's node."""
        with locked(self._folder.state):
            federation = self._folder.federation()
            with self._sql() as sql:
                # A site keeps its node when it renews its keys, so a run that is under way need not notice.
                for site in federation.sites:
                    renewals = [(site.node_pem, old.node_pem) for old in federation.replaced if old.name == site.name]
                    sql.executemany("UPDATE OR IGNORE node SET public_key = ? WHERE public_key = ?", renewals)
                # Flower would keep the row, and never take its key again, not even after a restore.
                keys = [site.node_pem for site in federation.sites]
                unlisted = f"public_key NOT IN ({', '.join('?' * len(keys))})"
                sql.execute(f"DELETE FROM node WHERE status = ? OR {unlisted}", [NodeStatus.UNREGISTERED, *keys])
            return {
                site.name: self.get_node_id_by_public_key(site.node_pem)
                or self.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, site.node_pem, 0)
                for site in federation.sites
            }

    def forget_run(self, run_id: int) -> None:
        """Flower removes a finished run's messages, and keeps its other rows for ever."""
        self.cleanup_run(run_id)
        with self._sql() as sql:
            for table in ("series_context", "run_series"):
                series = "SELECT series_id FROM run WHERE run_id = ?"
                sql.execute(f"DELETE FROM {table} WHERE series_id IN ({series})", [uint64_to_int64(run_id)])
            for table in ("message_ins", "message_res", "task_event", "series_runs", "task", "run"):
                sql.execute(f"DELETE FROM {table} WHERE run_id = ?", [uint64_to_int64(run_id)])

    def post(self, run_id: int, messages: Sequence[Message]) -> None:
        """They replace any that the run has not yet delivered to their nodes, so a slow link has no backlog."""
        with self._sql() as sql:
            sql.executemany(
                "DELETE FROM message_ins WHERE delivered_at = '' AND run_id = ? AND dst_node_id = ?",
                [(uint64_to_int64(run_id), uint64_to_int64(message.metadata.dst_node_id)) for message in messages],
            )
            for message in messages:
                _insert(sql, "message_ins", message)

    def nodes_with_messages(self) -> set[int]:
        with self._sql() as sql:
            return {int64_to_uint64(row[0]) for row in sql.execute(f"SELECT dst_node_id {_UNDELIVERED}", [time.time()])}

    def take_replies(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have come to these messages. Both are then deleted."""
        replies = []
        with self._sql() as sql:
            answered = {row[0] for row in sql.execute("SELECT reply_to_message_id FROM message_res")}
            for message_id in answered.intersection(message_ids):
                query = "DELETE FROM message_res WHERE reply_to_message_id = ? RETURNING *"
                replies += [_message(row) for row in sql.execute(query, [message_id]).fetchall()]
                sql.execute("DELETE FROM message_ins WHERE message_id = ?", [message_id])
        return replies

    # The rest is what Flower's own handlers call.

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        """Flower refuses a node that it takes to be online, and in the words that it has for an unknown key."""
        self.deactivate_node(node_id)
        return super().activate_node(node_id, heartbeat_interval)

    def get_node_id_by_public_key(self, public_key: bytes) -> int | None:
        query = "SELECT node_id FROM node WHERE public_key = ? AND status != ?"
        with self._sql() as sql:
            row = sql.execute(query, [public_key, NodeStatus.UNREGISTERED]).fetchone()
        return int64_to_uint64(row[0]) if row else None

    def get_message_ins(self, node_id: int, limit: int | None, *, run_id: int | None = None) -> list[Message]:
        query = f"SELECT * {_UNDELIVERED} AND dst_node_id = ? AND run_id = coalesce(?, run_id) ORDER BY rowid LIMIT ?"
        with self._sql() as sql:
            given = [time.time(), uint64_to_int64(node_id), run_id and uint64_to_int64(run_id), limit or -1]
            found = sql.execute(query, given).fetchall()
            # A message is delivered once, so its content need not be written out again with the row.
            claim = "UPDATE message_ins SET delivered_at = ?, content = x'' WHERE message_id = ? AND delivered_at = ''"
            return [
                _message(row) for row in found if sql.execute(claim, [now().isoformat(), row["message_id"]]).rowcount
            ]

    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        """Only a first reply, from the node to which the message went."""
        metadata = message.metadata
        if validate_message(message, is_reply_message=True):
            return False, []
        query = "SELECT 1 FROM message_ins WHERE message_id = ? AND dst_node_id = ? AND run_id = ?"
        given = [metadata.reply_to_message_id, uint64_to_int64(metadata.src_node_id), uint64_to_int64(metadata.run_id)]
        with self._sql() as sql:
            return bool(sql.execute(query, given).fetchone()) and _insert(sql, "message_res", message), []

    def get_run_status(self, run_ids: set[int]) -> dict[int, RunStatus]:
        query = "SELECT 1 FROM task WHERE run_id = ? AND finished_at IS NULL"
        with self._sql() as sql:
            running = {run for run in run_ids if sql.execute(query, [uint64_to_int64(run)]).fetchone()}
        return {run: RunStatus(Status.RUNNING if run in running else Status.FINISHED, "", "") for run in run_ids}

    def start_session(self, run_id: int) -> str:
        """A session tracks a message's objects, and there are none."""
        return ""

    def store_traffic(self, run_id: int, *, bytes_sent: int, bytes_recv: int) -> None:
        """`server run` counts the bytes."""

    @contextmanager
    def _sql(self) -> Iterator[sqlite3.Cursor]:
        """One transaction, on a connection from Flower's pool."""
        assert self._engine is not None
        with closing(self._engine.raw_connection()) as pooled:
            connection: Any = pooled.driver_connection
            with connection, closing(connection.cursor()) as cursor:
                cursor.row_factory = sqlite3.Row
                yield cursor


def _insert(sql: sqlite3.Cursor, table: str, message: Message) -> bool:
    row = rows.message_to_dict(message)
    rows.convert_uint64_values_in_dict_to_sint64(row, _IDS)
    statement = f"INSERT OR IGNORE INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return bool(sql.execute(statement, list(row.values())).rowcount)


def _message(stored: sqlite3.Row) -> Message:
    row = dict(stored)
    rows.convert_sint64_values_in_dict_to_uint64(row, _IDS)
    return rows.dict_to_message(row)
