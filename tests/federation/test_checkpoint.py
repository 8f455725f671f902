from contextlib import closing, suppress
from dataclasses import dataclass, field

import numpy as np
import pytest

from surlon.core.bundle import Array, Bundle
from surlon.core.errors import NonFiniteError, UserError
from surlon.core.lockstep import in_next_trip, together
from surlon.estimation.checkpoint import Checkpoint
from surlon_server.stored_checkpoint import StoredCheckpoint


class State(Bundle):
    values: Array


class Crash(BaseException):
    pass


@dataclass
class Sites:
    crash_at: int | None = None
    asked: list[float] = field(default_factory=list)

    def ask(self, value):
        return self._checked(in_next_trip(self._trip, value))

    def _trip(self, values):
        for value in values:
            if len(self.asked) == self.crash_at:
                raise Crash
            self.asked.append(value)
        return values

    def _checked(self, value):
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


def test_a_run_resumed_at_any_question_repeats_only_its_last_step_and_ends_the_same(tmp_path):
    expected = job(undisturbed := Sites(), Checkpoint())
    assert len(undisturbed.asked) > 10
    for crash_at in range(len(undisturbed.asked)):
        with closing(StoredCheckpoint(path := tmp_path / f"{crash_at}.sqlite")) as checkpoint, pytest.raises(Crash):
            job(Sites(crash_at), checkpoint)
        with closing(StoredCheckpoint(path)) as checkpoint:
            np.testing.assert_array_equal(job(resumed := Sites(), checkpoint), expected)
        assert resumed.asked in (undisturbed.asked[crash_at:], undisturbed.asked[crash_at - 1 :])


def test_steps_that_advance_together_each_resume_from_their_own_state(tmp_path):
    def both(sites, checkpoint):
        def count(key, start):
            def step(state):
                return State(values=np.append(state.values, sites.ask(state.values[-1])))

            return checkpoint.iterate(key, State(values=np.array([start])), step, lambda s: s.values[-1] > 99).values

        return np.concatenate(together(lambda: count("long", 0.0), lambda: count("short", 20.0)))

    expected = both(undisturbed := Sites(), Checkpoint())
    assert undisturbed.asked == [0, 20, 1, 61, 4, 13, 40]
    for crash_at in range(len(undisturbed.asked)):
        with closing(StoredCheckpoint(path := tmp_path / f"{crash_at}.sqlite")) as checkpoint, pytest.raises(Crash):
            both(Sites(crash_at), checkpoint)
        with closing(StoredCheckpoint(path)) as checkpoint:
            np.testing.assert_array_equal(both(resumed := Sites(), checkpoint), expected)
        assert len(resumed.asked) <= len(undisturbed.asked) - crash_at + 1


def test_a_new_run_inherits_states_and_skips_nothing(tmp_path):
    with closing(StoredCheckpoint(tmp_path / "old")) as checkpoint:
        job(sites := Sites(), checkpoint)
        assert checkpoint.inherited("short", State) is None
    with closing(StoredCheckpoint(tmp_path / "new", tmp_path / "old")) as checkpoint:
        assert len(checkpoint.inherited("short", State).values) == 3
        assert checkpoint.inherited("absent", State) is None
        job(again := Sites(), checkpoint)
    assert again.asked == sites.asked


@pytest.mark.parametrize("call", [lambda work: work(), together])
def test_steps_do_not_nest(call):
    checkpoint = Checkpoint()
    with pytest.raises(RuntimeError, match="do not nest"):
        checkpoint.remember("outer", State, lambda: call(lambda: checkpoint.remember("inner", State, lambda: None)))


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "run").write_text("not a database " * 100)
    with pytest.raises(UserError, match="run cannot be opened"):
        StoredCheckpoint(tmp_path / "run")
