from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from surlon.core.bundle import Array, Bundle
from surlon.core.errors import NonFiniteError, UserError
from surlon.estimation.checkpoint import Checkpoint
from surlon_server.stored_checkpoint import StoredCheckpoint


class State(Bundle):
    values: Array


class Crash(BaseException):
    pass


class Sites(SimpleNamespace):
    """Numbers the questions as a federation does, and holds a run to a site's rules about those numbers."""

    def ask(self, value):
        number, self.asked = self.asked, self.asked + 1
        self.memory.settled = max(self.memory.settled, self.settled)
        assert number >= self.memory.settled
        assert self.memory.questions.setdefault(number, value) == value
        if number == self.crash_at:
            raise Crash
        if value > 500:
            raise NonFiniteError("too large")
        return value * 3 + 1


def job(sites, checkpoint):
    def step(state):
        return State(values=np.append(state.values, sites.ask(sites.ask(state.values[-1]) / 2)))

    def watched(state):
        seen.append(state)
        return False

    first = checkpoint.remember("first", State, lambda: State(values=np.array([sites.ask(sites.ask(0.0))])))
    seen = [checkpoint.iterate("short", first, step, lambda state: len(state.values) == 3)]
    with suppress(NonFiniteError):
        checkpoint.iterate("diverging", seen[0], step, watched)
    last = checkpoint.remember("last", State, lambda: State(values=np.array([sites.ask(1.0), sites.ask(2.0)])))
    return np.append(seen[-1].values, last.values)


def new_sites(memory=None, crash_at=None):
    memory = memory or SimpleNamespace(questions={}, settled=0)
    return Sites(asked=0, settled=0, memory=memory, crash_at=crash_at)


def test_a_run_resumed_at_any_question_repeats_only_its_last_step_and_ends_the_same(tmp_path):
    undisturbed = new_sites()
    expected = job(undisturbed, Checkpoint())
    assert undisturbed.asked > 10
    for crash_at in range(undisturbed.asked):
        path, sites = tmp_path / f"{crash_at}.sqlite", new_sites(crash_at=crash_at)
        with closing(StoredCheckpoint(path, sites)) as checkpoint, pytest.raises(Crash):
            job(sites, checkpoint)
        sites = new_sites(sites.memory)
        with closing(StoredCheckpoint(path, sites)) as checkpoint:
            assert crash_at - 1 <= sites.asked <= crash_at
            np.testing.assert_array_equal(job(sites, checkpoint), expected)
        assert sites.memory.questions == undisturbed.memory.questions


def test_a_new_run_inherits_states_and_skips_nothing(tmp_path):
    with closing(StoredCheckpoint(tmp_path / "old", sites := new_sites())) as checkpoint:
        job(sites, checkpoint)
        assert checkpoint.inherited("short", State) is None
    with closing(StoredCheckpoint(tmp_path / "new", again := new_sites(), tmp_path / "old")) as checkpoint:
        assert len(checkpoint.inherited("short", State).values) == 3
        assert checkpoint.inherited("absent", State) is None
        job(again, checkpoint)
    assert again.memory.questions == sites.memory.questions


def test_steps_do_not_nest():
    checkpoint = Checkpoint()
    with pytest.raises(RuntimeError, match="do not nest"):
        checkpoint.remember("outer", State, lambda: checkpoint.remember("inner", State, lambda: None))


def test_a_question_outside_any_step_could_not_be_resumed_and_is_an_error(tmp_path):
    with closing(StoredCheckpoint(tmp_path / "run", sites := new_sites())) as checkpoint:
        sites.ask(1.0)
        with pytest.raises(RuntimeError, match="outside any checkpoint step"):
            job(sites, checkpoint)


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "run").write_text("not a database " * 100)
    with pytest.raises(UserError, match="run cannot be opened"):
        StoredCheckpoint(tmp_path / "run", new_sites())
