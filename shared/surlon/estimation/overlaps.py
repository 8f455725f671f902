"""Sums over two sets of patients that are nearly the same would show the few between them. Checked before any is."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE, Selection, tests
from surlon.estimation.job import Job
from surlon.features.question import Ask
from surlon.questions.differences import ChangedPatients
from surlon.questions.follow_up import count
from surlon.study.schema import Study
from surlon.survival.cox import censored_after, intervals_hiding_the_censored

Floats = NDArray[np.float64]


def changes_since_earlier_runs(ask: Ask, *, trains: bool) -> Floats:
    """The different counts that are not zero."""
    changed = ask(ChangedPatients(trains=trains)).round()
    return np.unique(changed[changed > 0])


def require_enough_change(study: Study, changes: Floats) -> None:
    if (changes < (min_cell := study.privacy.min_cell)).any():
        raise UserError(
            "The patients, or those of a training set or a fold, differ from an earlier run's in fewer than [privacy] "
            f"min_cell = {min_cell} patients, whom the difference between the two would show. Wait until more have "
            "changed, go back to the earlier data and settings, or set [privacy] epsilon. If only [evaluation] has "
            "changed, use another seed. Then start a new run."
        )


def with_safe_folds(job: Job) -> tuple[Job, list[int]]:
    """The job, and the folds to train without. The final model's sums less one fold's are those of its test patients.

    A site that is too small to be left out says so by an empty fold. Such sites together are a difference too.
    """
    study, min_cell, edges = job.study, job.study.privacy.min_cell, job.edges

    def counts_of(what: str, selection: Selection) -> Floats:
        return job.remember(f"counts for {what}", partial(count, job.ask, edges, [selection]))[0]

    def few(sizes: Floats) -> NDArray[np.bool_]:
        return (sizes > 0) & (sizes < min_cell)

    counts = np.array([counts_of(f"test fold {test.fold + 1}", test) for test in tests(study)])
    if not study.evaluation.leave_site_out:
        intervals = intervals_hiding_the_censored(counts, min_cell)
        sizes = _by_ending(censored_after(counts, intervals or len(edges)))
        sizes[:, 1] *= sizes[:, 1].sum() >= min_cell  # So few competing events are never summed.
        if (short := few(sizes).any(axis=0)).any():
            which = (
                "events and as many censored patients" if intervals else ("events", "competing events")[short.argmax()]
            )
            raise UserError(
                f"[evaluation] folds = {study.folds} leaves a fold with fewer than [privacy] min_cell = {min_cell} "
                f"{which}, which the difference between two models would show. Use fewer folds."
            )
        return replace(job, intervals=intervals), list(range(study.folds))
    everyone, sizes = _by_ending(counts_of("the training patients", EVERYONE)), _by_ending(counts)
    usable = sorted(np.flatnonzero(sizes[:, 0]).tolist(), key=lambda fold: -sizes[fold, 0])
    while usable and few(everyone - sizes[usable].sum(axis=0)).any():
        usable.pop()
    if not usable:
        raise UserError(
            f"[evaluation] leave_site_out: no site has [privacy] min_cell = {min_cell} events and censored patients, "
            "and leaves as many at the others. Use folds or test_fraction instead."
        )
    return job, sorted(usable)


def _by_ending(counts: Floats) -> Floats:
    """(…, 3) at least so many patients end in the event, in a competing one, and censored."""
    events, competing = counts[..., 0], counts[..., 3:4].sum(-1)
    return np.stack([events, competing, counts[..., 1] - events - competing], axis=-1).max(axis=-3).sum(axis=-2)
