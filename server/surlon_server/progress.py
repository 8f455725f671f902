"""How far each run has come. `server run` writes it, and the metrics endpoint and `server status` read it."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from surlon.core.errors import UserError
from surlon.core.files import is_locked
from surlon.protocol.codes import Code
from surlon.protocol.messages import Reply, Request
from surlon.service.documents import Document
from surlon_server.folder import ServerFolder

_WRITE_EVERY = 1.0
_FINISHED_KEPT = 20


class Progress(Document):
    run: str
    study: str
    out: str
    state: Literal["running", "stopped", "finished"] = "running"
    stage: str = ""
    step: int = 0
    loss: float | None = None
    waiting_for: tuple[str, ...] = ()
    last_trip_at: float
    trips: int = 0
    trip_seconds: float = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    errors: dict[str, dict[str, int]] = {}  # noqa: RUF012
    """By site, then by code."""

    @property
    def has_process(self) -> bool:
        """A `server run` that is killed cannot note it in `state`, but it lets go of its folder."""
        return self.state == "running" and is_locked(Path(self.out))


class ProgressFile:
    def __init__(self, folder: ServerFolder, run: str, study: str, out: Path) -> None:
        self._path = folder.progress_file(run)
        self._written = 0.0
        for finished in [each for each in all_progress(folder) if each.state == "finished"][:-_FINISHED_KEPT]:
            folder.progress_file(finished.run).unlink(missing_ok=True)
        resumed = self._path.exists()
        self._now = Progress.read(self._path) if resumed else Progress(run=run, study=study, out="", last_trip_at=0)
        self.note(state="running", out=str(out.resolve()), last_trip_at=time.time(), at_once=True)

    def note(self, *, at_once: bool = False, **changes: Any) -> None:
        self._now = self._now.model_copy(update=changes)
        if at_once or time.monotonic() - self._written > _WRITE_EVERY:
            self._now.write(self._path)
            self._written = time.monotonic()

    def note_step(self, stage: str, step: int, loss: float | None) -> None:
        if loss is None and stage == self._now.stage:
            loss = self._now.loss
        self.note(stage=stage, step=int(step), loss=float(loss) if loss is not None and math.isfinite(loss) else None)

    def note_trip(self, requests: Sequence[Request], replies: Mapping[str, Sequence[Reply]], seconds: float) -> None:
        now, errors = self._now, dict(self._now.errors)
        for site, own in replies.items():
            if refusals := {reply.code.value for reply in own if reply.code not in (Code.OK, Code.WITHHELD)}:
                errors[site] = dict(Counter(errors.get(site, {})) + Counter(refusals))
        self.note(
            waiting_for=(),
            last_trip_at=time.time(),
            trips=now.trips + 1,
            trip_seconds=now.trip_seconds + seconds,
            bytes_sent=now.bytes_sent + sum(request.size for request in requests) * len(replies),
            bytes_received=now.bytes_received + sum(reply.size for own in replies.values() for reply in own),
            errors=errors,
        )


def all_progress(folder: ServerFolder) -> list[Progress]:
    """The oldest first. One that is removed meanwhile, or damaged, must not hide the others or stop a new run."""
    runs = []
    for path in folder.runs.glob("*.json"):
        with suppress(UserError):
            runs.append(Progress.read(path))
    return sorted(runs, key=lambda run: run.last_trip_at)
