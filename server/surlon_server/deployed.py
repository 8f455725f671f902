"""`server run`: one study on the real sites, begun or resumed."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal

from flwr.app import Context
from flwr.serverapp import Grid

from surlon.core.errors import UserError
from surlon.core.files import locked, sync_tree
from surlon.core.terminal import Watcher, unwatched
from surlon.data.study_file import StudySource, load_study
from surlon.estimation.checkpoint import Checkpoint
from surlon.protocol.messages import Greeting, Terms
from surlon.service.database import databases_in
from surlon.service.documents import Document
from surlon.study.hashing import study_hash
from surlon.study.schema import Study
from surlon_server.app import server_app
from surlon_server.federation import Federation
from surlon_server.folder import ServerFolder
from surlon_server.link.grid import LinkGrid
from surlon_server.progress import ProgressFile
from surlon_server.retrying_transport import GOING_ON_WITHOUT, RetryingTransport, to_invited_sites
from surlon_server.roster_agreement import agree_on_roster, possible_rosters
from surlon_server.run import Run, run_study
from surlon_server.run_folder import claim
from surlon_server.stored_checkpoint import StoredCheckpoint, keep_only_networks
from surlon_server.validation import ValidationTask

RECORD_FILE = "deployment.json"


class RunRecord(Document):
    """Ties a run folder to its study, its roster, and its checkpoint in the coordinator's folder."""

    terms: Terms
    sites: tuple[str, ...]
    began_with: tuple[str, ...] = ()
    started_from: Terms | None = None
    split: str | None = None
    """The settings that say which patients are held out."""
    evaluates: str | None = None
    """The trained model that the run tests, if it trains none."""
    state: Literal["training", "delivered", "finished"] = "training"

    @property
    def first_sites(self) -> tuple[str, ...]:
        """More than `sites`, if some have left a private run."""
        return self.began_with or self.sites


def run_deployed(
    path: Path | str,
    study: StudySource,
    out: Path | str,
    *,
    start_from: Path | str | None = None,
    evaluate: Path | str | None = None,
    recalibrate: bool = False,
    watch: Watcher = unwatched,
    tell: Callable[[str], None] = lambda notice: None,
) -> Run | None:
    """Train and evaluate on the real sites, waiting for any that is missing. `start_server` must be running.

    Args:
        path: The coordinator's folder.
        study: A study that every site has approved, its TOML file, or a mapping of the same shape.
        out: The run folder. If it holds an unfinished run, that run is resumed.
        start_from: The folder of an earlier run to start from. Not for a private study.
        evaluate: The folder of a trained model to test on every patient, in place of training one.
        recalibrate: With `evaluate`, also give that model these patients' level of risk.
        watch: Called with the stage, the steps done and their total, to show progress.
        tell: Called with each notice, such as which site is being waited for.

    Returns:
        The run, with its `model` and `metrics`. None if `out` already held the results.

    Examples:
        >>> run = run_deployed("coordinator", "study.toml", "run", tell=print)  # doctest: +SKIP
    """
    folder, study, out = ServerFolder.existing(path), load_study(study), Path(out)
    task = ValidationTask.of(study, evaluate, recalibrate)
    evaluates = task.identity if task else None
    if task and start_from is not None:
        raise UserError("--evaluate trains nothing, so it cannot start from another run. Leave out one of the two.")
    if study.is_private and start_from is not None:
        raise UserError(
            "A private study cannot use --start-from: the other run's weights lie outside its guarantee. Leave it "
            "out. Sites repeat their stored answers to a study that is run again, at no cost."
        )
    ancestor = None if start_from is None else _ancestor(folder, study, Path(start_from))
    record_file, results = out / RECORD_FILE, list[Run]()
    if not record_file.exists():
        claim(out)
    with databases_in(folder.state), ExitStack() as stack:
        stack.enter_context(locked(out, f"Another `surlon server run` is writing to {out}."))
        earlier = _resumed(study, out, ancestor) if record_file.exists() else None
        if earlier and not (task.continues(earlier.evaluates) if task else earlier.evaluates is None):
            raise UserError(f"The run in {out} had another --evaluate or --recalibrate. Choose another --out.")
        if earlier and earlier.state == "finished":
            return None
        grid = stack.enter_context(closing(LinkGrid(folder)))
        if earlier:
            record, greetings = _rejoined(folder, study, earlier, out, grid, tell)
        else:
            greetings = _greet_roster(folder, study, grid, tell)
            terms = Terms(study=study_hash(study), roster=_roster(greetings), run=secrets.token_hex(16))
            record = RunRecord(
                terms=terms, sites=tuple(greetings), started_from=ancestor, split=_split(study), evaluates=evaluates
            )
        tell(f"{'Resuming' if earlier else 'Starting'} run {record.terms.run[:12]} with {', '.join(record.sites)}.")
        progress = ProgressFile(folder, record.terms.run, study.name, out)
        record.write(record_file)

        def connect(grid_: Grid, _: Context) -> tuple[Federation, Checkpoint]:
            nodes = {site: grid.sites[site] for site in record.sites}
            transport = RetryingTransport(grid_, nodes, folder, tell, progress)
            federation = Federation(study, record.terms, transport, greetings, record.first_sites)
            inherited = folder.checkpoint(record.started_from.run) if record.started_from else None
            checkpoint = StoredCheckpoint(folder.checkpoint(record.terms.run), inherited)
            return federation, stack.enter_context(closing(checkpoint))

        def watched(stage: str, done: int, total: int, loss: float | None = None) -> None:
            progress.note_step(stage, done, loss)
            watch(stage, done, total, loss)

        def job(federation: Federation, checkpoint: Checkpoint) -> None:
            # A site that has closed the run answers no more, so after delivery only the closing may be repeated.
            if record.state == "training":
                results.append((task.run if task else run_study)(study, federation, checkpoint, out, watched))
                sync_tree(out)
                record.model_copy(update={"state": "delivered"}).write(record_file)

        try:
            server_app(connect, job)(grid, grid.server_context())
        except BaseException:
            progress.note(state="stopped", at_once=True)
            raise
        keep_only_networks(folder.checkpoint(record.terms.run), keep=not study.is_private)
        record.model_copy(update={"state": "finished"}).write(record_file)
        progress.note(state="finished", at_once=True)
    return results[0] if results else None


def _greet_roster(
    folder: ServerFolder, study: Study, grid: LinkGrid, tell: Callable[[str], None], terms: Terms | None = None
) -> dict[str, Greeting]:
    transport, named = to_invited_sites(grid, folder, study, tell), study.federation.sites
    rosters = [frozenset(named)] if named else possible_rosters([site.name for site in folder.federation().sites])
    greetings = agree_on_roster(transport.greet(study, terms), rosters)
    if later := sorted(set(transport.nodes).difference(greetings)):
        tell(f"Not taking part: {', '.join(later)}. The others approved this study without them.")
    return greetings


def _roster(greetings: Mapping[str, Greeting]) -> str:
    return next(iter(greetings.values())).roster


def _resumed(study: Study, out: Path, ancestor: Terms | None) -> RunRecord:
    record = RunRecord.read(out / RECORD_FILE)
    if record.terms.study != study_hash(study):
        raise UserError(f"{out} holds a run of another study. Choose another --out.")
    named = set(study.federation.sites or record.sites)
    if named != set(record.sites) and not (_may_lose_sites(study, record) and named <= set(record.first_sites)):
        raise UserError(f"{out} holds a run with other sites: {', '.join(record.sites)}. {GOING_ON_WITHOUT}")
    if ancestor not in (None, record.started_from):
        raise UserError(f"{out} holds a run that did not start from that one. Leave out --start-from to resume it.")
    return record


def _may_lose_sites(study: Study, record: RunRecord) -> bool:
    """Only where each site's answers are private by themselves."""
    return study.is_private and study.privacy.colluding_sites is None and record.state == "training"


def _rejoined(
    folder: ServerFolder, study: Study, record: RunRecord, out: Path, grid: LinkGrid, tell: Callable[[str], None]
) -> tuple[RunRecord, dict[str, Greeting]]:
    """The record of an unfinished run with the sites that remain, and what they say of it."""
    wanted = study.federation.sites or record.sites
    remaining = tuple(site for site in sorted(wanted) if site in grid.sites)
    if record.state == "delivered":
        return record.model_copy(update={"sites": remaining}), {}
    if not remaining:
        raise UserError(f"The run in {out} was begun from another coordinator's folder than {folder.path}.")
    if (gone := sorted(set(wanted).difference(remaining))) and not _may_lose_sites(study, record):
        raise UserError(f"{gone[0]}, a site of the run in {out}, has been revoked. {GOING_ON_WITHOUT}")
    greetings = _greet_roster(folder, study.with_settings(federation={"sites": remaining}), grid, tell, record.terms)
    if not folder.checkpoint(record.terms.run).exists():
        tell(f"{folder.path} has no checkpoint of this run, so it repeats every step.")
    terms = record.terms.replace(roster=_roster(greetings)) if _may_lose_sites(study, record) else record.terms
    return record.model_copy(update={"terms": terms, "sites": remaining, "began_with": record.first_sites}), greetings


def _split(study: Study) -> str:
    keys: dict[str, Any] = {"seed": True, "evaluation": {"test_fraction", "folds"}, "data": {"patient", "split"}}
    return study.model_dump_json(include=keys)


def _ancestor(folder: ServerFolder, study: Study, run: Path) -> Terms:
    if (run / RECORD_FILE).exists():
        record = RunRecord.read(run / RECORD_FILE)
        if record.split != _split(study):
            raise UserError(
                f"--start-from: {run} held out other patients, so its network has trained on this study's test "
                "patients. Keep its seed, [evaluation], and [data] patient and split, or leave out --start-from."
            )
        if record.state == "finished" or folder.checkpoint(record.terms.run).exists():
            return record.terms
    raise UserError(f"--start-from: {folder.path} has no checkpoint for {run}. Give the --out of an earlier run.")
