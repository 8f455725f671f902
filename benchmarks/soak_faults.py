"""What a year does to a federation. Each fault has struck when its block begins, and is over when it ends."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from random import Random

from benchmarks.soak_federation import RUN, WITNESS, TendedFederation
from surlon_sim.loopback import SERVER

LINK, NGINX, NODE = "The SuperLink", "nginx", "a node"
SERVICE = SERVER, LINK, NGINX
_OUTLASTS_A_LEASE = 75


@dataclass(frozen=True)
class Fault:
    strike: Callable[[TendedFederation, Random], AbstractContextManager[None]]
    restarts_service: bool = False
    """Whether it ends a process of `server start`, and so hides what memory that had gathered."""
    seconds: float | None = None
    """How long it lasts, if not a few seconds at random."""


def _victim(federation: TendedFederation, random: Random) -> str:
    return random.choice([name for name in federation.sites if name != WITNESS])


def _signal(federation: TendedFederation, names: list[str], number: signal.Signals) -> None:
    for name in names:
        if name in (LINK, NGINX):
            # Each leads a group of its own, which holds the workers of nginx.
            with suppress(ProcessLookupError):
                os.killpg(federation.child(name), number)
        else:
            federation.processes[name].send_signal(number)


@contextmanager
def _kill(targets: tuple[str, ...], federation: TendedFederation, random: Random) -> Iterator[None]:
    _signal(federation, [_victim(federation, random) if each == NODE else each for each in targets], signal.SIGKILL)
    yield


@contextmanager
def _freeze(targets: tuple[str, ...], federation: TendedFederation, random: Random) -> Iterator[None]:
    names = [random.choice(list(federation.sites)) if each == NODE else each for each in targets]
    _signal(federation, names, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(federation, names, signal.SIGCONT)


@contextmanager
def _cut(count: int, federation: TendedFederation, random: Random) -> Iterator[None]:
    relays = random.sample(list(federation.relays.values()), count)
    for relay in relays:
        relay.cut()
    yield
    for relay in relays:
        relay.mend()


FAULTS = {
    "kill a node": Fault(partial(_kill, (NODE,))),
    "kill `server run`": Fault(partial(_kill, (RUN,))),
    "kill `server start`": Fault(partial(_kill, (SERVER,)), restarts_service=True),
    "kill the SuperLink": Fault(partial(_kill, (LINK,)), restarts_service=True),
    "kill nginx": Fault(partial(_kill, (NGINX,)), restarts_service=True),
    "kill the whole coordinator": Fault(partial(_kill, (RUN, *SERVICE)), restarts_service=True),
    "freeze a node": Fault(partial(_freeze, (NODE,))),
    "freeze `server run`": Fault(partial(_freeze, (RUN,))),
    "freeze the SuperLink": Fault(partial(_freeze, (LINK,))),
    "cut a link": Fault(partial(_cut, 1)),
    "cut every link": Fault(partial(_cut, 3)),
    "freeze a node for 75 s": Fault(partial(_freeze, (NODE,)), seconds=_OUTLASTS_A_LEASE),
    "freeze the SuperLink for 75 s": Fault(partial(_freeze, (LINK,)), seconds=_OUTLASTS_A_LEASE),
    "freeze the whole coordinator for 75 s": Fault(partial(_freeze, (RUN, *SERVICE)), seconds=_OUTLASTS_A_LEASE),
}


def schedule(studies: int, each: int, random: Random) -> list[list[str]]:
    """`each` faults for every study, dealt so that all kinds come up. A long one comes once.

    The coordinator's service is killed only in the first half, so that the second shows whether its memory grows.
    """

    def dealt(kinds: list[str], count: int) -> list[str]:
        short = [name for name in kinds if FAULTS[name].seconds is None]
        deck = random.sample(kinds, len(kinds))
        while len(deck) < count:
            deck += random.sample(short, len(short))
        return random.sample(deck[:count], count)

    gentle = [name for name, fault in FAULTS.items() if not fault.restarts_service and fault.seconds is None]
    names = dealt(list(FAULTS), studies // 2 * each) + dealt(gentle, (studies - studies // 2) * each)
    return [names[study * each : (study + 1) * each] for study in range(studies)]
