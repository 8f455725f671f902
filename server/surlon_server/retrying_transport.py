"""A transport for real links. It waits for a missing site, names it, and sends again what may have been lost.

Sending twice is harmless: a site replays its stored answer.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import filterfalse

from flwr.serverapp import Grid

from surlon.core.errors import UserError
from surlon.core.files import is_locked
from surlon.protocol.messages import Reply, Request
from surlon.study.schema import Study
from surlon_server.folder import ServerFolder
from surlon_server.link.grid import LinkGrid
from surlon_server.progress import ProgressFile
from surlon_server.transport import Transport

_LOOK_EVERY = 0.5
_FIRST_RESEND, _RAREST_RESEND = 60.0, 900.0
_SLOW = 15.0


class RetryingTransport(Transport):
    def __init__(
        self,
        grid: Grid,
        nodes: Mapping[str, int],
        folder: ServerFolder,
        tell: Callable[[str], None],
        progress: ProgressFile | None = None,
    ) -> None:
        super().__init__(grid, nodes)
        self._folder, self._tell, self._progress = folder, tell, progress
        self._enrolled = {site for site in folder.federation().sites if site.name in nodes}
        self._sessions = self._current_sessions()
        self._next_look, self._next_resend, self._notice = 0.0, 0.0, ""

    def round_trip(self, requests: Sequence[Request]) -> Iterator[tuple[str, list[Reply]]]:
        self._next_look, self._next_resend, self._notice = _LOOK_EVERY, _FIRST_RESEND, ""
        began, replies = time.monotonic(), {}
        for site, own in super().round_trip(requests):
            replies[site] = own
            yield site, own
        if self._notice:
            self._tell("Every site has answered.")
        if self._progress:
            self._progress.note_trip(requests, replies, time.monotonic() - began)

    def _lost(self, missing: set[str], waited: float) -> list[str]:
        if waited < self._next_look:
            return []
        self._next_look = waited + _LOOK_EVERY
        for site in filterfalse(self._folder.federation().vouches_for, self._enrolled):
            raise UserError(f"{site.name} has been revoked. {GOING_ON_WITHOUT}")
        before, self._sessions = self._sessions, self._current_sessions()
        self._report(missing, waited)
        overdue = waited > self._next_resend
        if overdue:
            self._next_resend = waited + min(waited, _RAREST_RESEND)
        # Flower delivers a message once, so whatever was on its way when a site reconnected is gone.
        return [s for s in missing & self._sessions.keys() if overdue or self._sessions[s] != before.get(s)]

    def _current_sessions(self) -> dict[str, str]:
        """When each connected site last connected."""
        since = {node.node_id: node.last_activated_at for node in self.grid.get_nodes()}
        return {site: since[node] for site, node in self.nodes.items() if node in since}

    def _report(self, missing: set[str], waited: float) -> None:
        if waited < _SLOW and missing <= self._sessions.keys():
            return
        states = (
            f"{site} ({'no answer yet' if site in self._sessions else 'not connected'})" for site in sorted(missing)
        )
        notice = f"Waiting for {', '.join(states)}."
        if notice != self._notice:
            self._notice = notice
            if not is_locked(self._folder.service_lock):
                notice += f" No site can connect until `surlon server start {self._folder.path}` runs."
            self._tell(notice)
            if self._progress:
                self._progress.note(waiting_for=tuple(sorted(missing)), at_once=True)


def to_invited_sites(grid: LinkGrid, folder: ServerFolder, study: Study, tell: Callable[[str], None]) -> Transport:
    """To the sites that the study names, or else to all."""
    invited = {site.name: grid.sites[site.name] for site in folder.federation().roster(study.federation.sites)}
    if not invited:
        raise UserError(f"No site is enrolled. Run `surlon server enrol {folder.path}` on their request.json files.")
    return RetryingTransport(grid, invited, folder, tell)


GOING_ON_WITHOUT = (
    "To go on without it, list the others under [federation] sites, and have them approve the study again. The same "
    "command then finishes a private study, at no new charge. One that shares its noise needs a new name, and is "
    "charged again. A study without epsilon needs another --out, and can --start-from this one."
)
