"""What a year does to a federation. Each fault has struck when its block begins, and is over when it ends."""

import os
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.soak_federation import RUN, WITNESS, TendedFederation
from surlon_client.backup import back_up_site
from surlon_client.restore import restore_site
from surlon_server.backup import back_up_server, restore_server
from surlon_sim.loopback import SERVER

LINK, NGINX, NODE = "The SuperLink", "nginx", "a node"
SERVICE = SERVER, LINK, NGINX
_OUTLASTS_A_LEASE = 75


@dataclass(frozen=True)
class Fault:
    strike: Callable[[TendedFederation, Random], AbstractContextManager[None]]
    restarts_service: bool = False
    """Whether it ends a process of `server start`, and so hides what memory that had gathered."""
    loses_noise: bool = False
    """Whether it loses a ledger's latest answers. No private study can go on after that, so it strikes exact ones."""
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


def _back_up(federation: TendedFederation, name: str) -> Path:
    (file := federation.root / "backups" / name / "latest.backup").parent.mkdir(parents=True, exist_ok=True)
    if name == SERVER:
        back_up_server(federation.server.path, file)
    else:
        back_up_site(federation.sites[name].path, file)
    return file


@contextmanager
def _back_up_one(target: str, federation: TendedFederation, random: Random) -> Iterator[None]:
    _back_up(federation, _victim(federation, random) if target == NODE else target)
    yield


@contextmanager
def _restore_site(federation: TendedFederation, random: Random, *, lost: bool) -> Iterator[None]:
    site = federation.sites[name := _victim(federation, random)]
    file = _back_up(federation, name)
    _stop_later(federation, [name])
    if lost:
        federation.evidence.gather(name, site)
        shutil.rmtree(site.path)
    restore_site(file, site.path)
    yield


@contextmanager
def _restore_coordinator(federation: TendedFederation, random: Random, *, lost: bool) -> Iterator[None]:
    file = _back_up(federation, SERVER)
    _stop_later(federation, [RUN, *SERVICE])
    if lost:
        shutil.rmtree(federation.server.path)
    restore_server(file, federation.server.path)
    yield


def _stop_later(federation: TendedFederation, names: list[str]) -> None:
    """After answers of which the backup knows nothing."""
    federation.await_answers(2)
    _signal(federation, names, signal.SIGKILL)
    for name in federation.processes.keys() & names:
        federation.processes[name].wait()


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
    "back up a site": Fault(partial(_back_up_one, NODE)),
    "back up the coordinator": Fault(partial(_back_up_one, SERVER)),
    "restore a site over its folder": Fault(partial(_restore_site, lost=False)),
    "restore a site that lost its folder": Fault(partial(_restore_site, lost=True), loses_noise=True),
    "restore the coordinator over its folder": Fault(partial(_restore_coordinator, lost=False), restarts_service=True),
    "restore a coordinator that lost its folder": Fault(
        partial(_restore_coordinator, lost=True), restarts_service=True
    ),
    "freeze a node for 75 s": Fault(partial(_freeze, (NODE,)), seconds=_OUTLASTS_A_LEASE),
    "freeze the SuperLink for 75 s": Fault(partial(_freeze, (LINK,)), seconds=_OUTLASTS_A_LEASE),
    "freeze the whole coordinator for 75 s": Fault(partial(_freeze, (RUN, *SERVICE)), seconds=_OUTLASTS_A_LEASE),
}


def is_private(study: int) -> bool:
    return study % 3 == 1


def schedule(studies: int, each: int, random: Random) -> list[list[str]]:
    """`each` faults for every study, dealt from shuffled decks so that all kinds come up. A long one comes once.

    The coordinator's service is killed only in the first half, so that the second shows whether its memory grows.
    """
    short = [name for name, fault in FAULTS.items() if fault.seconds is None]
    gentle = [name for name in short if not FAULTS[name].restarts_service]
    deck, plan = random.sample(list(FAULTS), len(FAULTS)), []
    for study in range(studies):
        kinds = short if study < studies / 2 else gentle
        allowed = [name for name in FAULTS if name in kinds or name not in short]
        allowed = [name for name in allowed if not (is_private(study) and FAULTS[name].loses_noise)]
        while len(hand := [name for name in deck if name in allowed][:each]) < each:
            deck += random.sample(kinds, len(kinds))
        for name in hand:
            deck.remove(name)
        plan.append(hand)
    return plan
