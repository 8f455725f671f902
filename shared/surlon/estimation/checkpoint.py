"""The steps of a run, each done once.

Every question is asked inside one `compute` or `step`, and follows from the state alone. A resumed run therefore
skips what is stored and repeats the unfinished step's questions, to which a private study's sites replay their answers.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from surlon.core.bundle import Bundle
from surlon.core.errors import NonFiniteError
from surlon.features.question import Ask

B = TypeVar("B", bound=Bundle)

_IN_A_STEP = ContextVar("in a step", default=False)
"""For each of the tasks that advance together."""


@dataclass(frozen=True)
class Entry(Generic[B]):
    state: B | None
    failure: str | None = None
    """The message of the `NonFiniteError` that ended the work under this key."""


class Checkpoint:
    """Keeps each key's latest state in memory. `StoredCheckpoint` keeps it on disk."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    def remember(self, key: str, kind: type[B], compute: Callable[[], B]) -> B:
        """What is stored under `key`, computed first if nothing is."""
        entry = self._load(key, kind)
        return entry.state if entry.state is not None else self._advance(key, entry, compute)

    def iterate(self, key: str, first: B, step: Callable[[B], B], done: Callable[[B], bool]) -> B:
        """Apply `step` until `done`, from the state stored under `key`, or else from `first`."""
        entry = self._load(key, type(first))
        state = first if entry.state is None else entry.state
        while not done(state):
            state = self._advance(key, entry, partial(step, state))
            entry = Entry(state)
        return state

    def inherited(self, key: str, kind: type[B]) -> B | None:
        """The state stored under `key` by the run that this one starts from, if there is one."""
        return None

    def keeping_totals(self, ask: Ask) -> Ask:
        """`ask`, such that a step that is repeated gets the totals that it got before, even from fewer sites."""
        return ask

    def _advance(self, key: str, entry: Entry[B], compute: Callable[[], B]) -> B:
        if _IN_A_STEP.get():
            raise RuntimeError(f"checkpoint steps do not nest, but '{key}' began inside another")
        if entry.failure is not None:
            raise NonFiniteError(entry.failure)
        outside = _IN_A_STEP.set(True)
        try:
            state = compute()
        except NonFiniteError as error:
            # The run may go on without this work, and a resumed run must take the same way.
            self._store(key, Entry(entry.state, str(error)))
            raise
        finally:
            _IN_A_STEP.reset(outside)
        self._store(key, Entry(state))
        return state

    def _load(self, key: str, kind: type[B]) -> Entry[B]:
        return self._entries.get(key, Entry(None))

    def _store(self, key: str, entry: Entry[B]) -> None:
        self._entries[key] = entry
