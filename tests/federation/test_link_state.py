"""The SuperLink's plain SQL, against Flower's own state on the same database."""

import sqlite3
from contextlib import closing

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate.sql_linkstate import SqlLinkState

from surlon_client.membership import renew_keys
from surlon_server.enrolment import enrol, revoke
from surlon_server.link.grid import LinkGrid
from surlon_server.link.grid_base import set_message_id
from surlon_server.link.state import LinkState


@pytest.fixture
def grid(folders):
    with closing(LinkGrid(folders.server)) as grid:
        yield grid


@pytest.fixture
def state(folders, grid):
    with closing(LinkState(folders.server)) as state:
        yield state


def question(node, blob):
    return Message(RecordDict({"record": ConfigRecord({"blob": blob})}), node, "query")


def reply(message, name):
    answer = Message(message.content, reply_to=message)
    set_message_id(answer, name * 64)
    return answer


def essence(messages):
    return [
        (m.metadata.message_id, m.metadata.run_id, m.metadata.src_node_id, m.content["record"]["blob"])
        for m in messages
    ]


def test_flower_s_own_code_can_play_either_end(grid, state):
    node, run = grid.sites["east"], grid.run.run_id
    state.activate_node(node, 30)
    sent = [question(node, b"first"), question(node, b"second")]
    ids = grid.push_messages(sent)
    assert state.nodes_with_messages() == {node}
    assert state.get_message_ins(grid.sites["west"], 1) == []
    received = SqlLinkState.get_message_ins(state, node, 1) + state.get_message_ins(node, 1)
    assert essence(received) == essence(sent)
    assert state.get_message_ins(node, 1) == SqlLinkState.get_message_ins(state, node, 1) == []

    replies = [reply(received[0], "a"), reply(received[1], "b")]
    assert state.store_message_res(replies[0])
    assert state.store_message_and_object_tree(replies[1], ObjectTree(), "")[0]
    assert essence(grid.pull_messages(ids[:1]) + state.get_message_res({ids[1]}, run)) == essence(replies)
    assert state.get_run_status({run}) == SqlLinkState.get_run_status(state, {run})


def test_only_the_first_reply_of_the_node_that_was_asked_is_kept(grid, state):
    (message_id,) = grid.push_messages([question(grid.sites["east"], b"")])
    (received,) = state.get_message_ins(grid.sites["east"], 1)
    forged = reply(received, "a")
    forged.metadata.__dict__["_src_node_id"] = grid.sites["west"]
    attempts = forged, reply(received, "b"), reply(received, "c")
    assert [state.store_message_and_object_tree(m, ObjectTree(), "")[0] for m in attempts] == [False, True, False]
    assert [message.metadata.message_id for message in grid.pull_messages([message_id])] == ["b" * 64]
    assert (state.num_message_ins(), state.num_message_res()) == (0, 0)


def test_a_revoked_key_is_no_node_s(folders, grid, state):
    key = folders.sites["west"].member().node_pem
    assert state.get_node_id_by_public_key(key) == grid.sites["west"]
    revoke(folders.server.path, "west")
    assert state.sync_nodes() == {name: node for name, node in grid.sites.items() if name != "west"}
    assert state.get_node_id_by_public_key(key) is SqlLinkState.get_node_id_by_public_key(state, key) is None


def test_a_grid_whose_flower_run_has_expired_goes_on_in_a_new_one(grid, state, monkeypatch):
    expired, message = grid.run.run_id, question(grid.sites["east"], b"late")
    state.stop_run(expired)
    monkeypatch.setattr("surlon_server.link.grid.HEARTBEAT_MIN_INTERVAL", 0)
    grid.push_messages([message])
    (received,) = state.get_message_ins(grid.sites["east"], 1)
    assert state.get_run_status({expired})[expired].status == "finished"
    assert state.get_run_status({received.metadata.run_id})[grid.run.run_id].status == "running"


def test_a_site_that_is_slow_to_collect_finds_only_the_latest_message(grid, state):
    east, west = grid.sites["east"], grid.sites["west"]
    grid.push_messages([question(east, b"old"), question(west, b"old")])
    grid.push_messages([question(east, b"new")])
    waiting = [[m.content["record"]["blob"] for m in state.get_message_ins(node, None)] for node in (east, west)]
    assert waiting == [[b"new"], [b"old"]]


def test_finished_runs_leave_no_rows_behind(folders, grid):
    def rows_after(runs):
        for _ in range(runs):
            with closing(LinkGrid(folders.server)) as another:
                another.push_messages([question(another.sites["east"], b"")])
        with closing(sqlite3.connect(folders.server.link_database)) as database:
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            return {table: database.execute(f"SELECT count(*) FROM {table}").fetchone() for (table,) in tables}

    assert rows_after(2) == rows_after(3)


def test_a_site_keeps_its_node_when_its_keys_are_renewed(folders, grid, state):
    west = folders.sites["west"]
    before, after = west.member(), renew_keys(west.path)
    enrol(folders.server.path, [west.request_file])
    assert state.sync_nodes() == grid.sites
    assert [state.get_node_id_by_public_key(keys.node_pem) for keys in (before, after)] == [None, grid.sites["west"]]
