"""Independent pieces of work that advance side by side, so that their questions share round trips.

Each piece is ordinary code that asks and waits. It runs in a greenlet, which is set aside while it waits. Only one runs
at a time, and always in the same order, so a run needs no locks and can be repeated exactly.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, overload

from greenlet import getcurrent, greenlet

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


@dataclass(eq=False)
class _Call:
    send: Callable[[list[Any]], Sequence[Any]]
    item: Any
    result: Any = None


class _Task(greenlet):
    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(work)
        self.gr_context = copy_context()
        self.leads = False


def in_next_trip(send: Callable[[list[A]], Sequence[B]], item: A) -> B:
    """What `send` gives for `item`. Within `together`, one call of `send` takes the items of all the tasks."""
    _wait_for([call := _Call(send, item)])
    return call.result


@overload
def together(a: Callable[[], A], b: Callable[[], B], /) -> tuple[A, B]: ...
@overload
def together(a: Callable[[], A], b: Callable[[], B], c: Callable[[], C], /) -> tuple[A, B, C]: ...
@overload
def together(
    a: Callable[[], A], b: Callable[[], B], c: Callable[[], C], d: Callable[[], D], /
) -> tuple[A, B, C, D]: ...
@overload
def together(*work: Callable[[], A]) -> tuple[A, ...]: ...
def together(*work: Callable[[], Any]) -> tuple[Any, ...]:
    """The result of each, in as many trips as the longest takes. Calls may nest. An error in one ends them all.

    No task may rest on a check that another makes: its questions would leave before that check could stop them.
    """
    tasks, results = list(map(_Task, work)), dict[_Task, Any]()
    try:
        while len(results) < len(tasks):
            leads, calls = is_leading(), list[_Call]()
            for task in [task for task in tasks if task not in results]:
                task.leads = leads and not calls
                given = task.switch()
                if task.dead:
                    results[task] = given
                else:
                    calls += given
            if calls:
                _wait_for(calls)
    finally:
        for task in filter(None, tasks):
            task.throw()
    return tuple(results[task] for task in tasks)


def map_together(work: Callable[[A], B], items: Iterable[A]) -> tuple[B, ...]:
    return together(*(partial(work, item) for item in items))


def is_leading() -> bool:
    """Whether this is the first of the unfinished tasks, or the only one. Progress is shown for that one alone."""
    return not isinstance(task := getcurrent(), _Task) or task.leads


def _wait_for(calls: list[_Call]) -> None:
    if isinstance(task := getcurrent(), _Task) and task.parent is not None:
        task.parent.switch(calls)
        return
    for send in dict.fromkeys(call.send for call in calls):
        own = [call for call in calls if call.send == send]
        for call, result in zip(own, send([call.item for call in own]), strict=True):
            call.result = result
