"""Sums over two sets of patients that are nearly the same would show the few between them. Checked before any is."""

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


def changes_since_earlier_runs(ask: Ask, *, trains: bool) -> NDArray[np.float64]:
    """The different counts that are not zero."""
    changed = ask(ChangedPatients(trains=trains)).round()
    return np.unique(changed[changed > 0])


def require_enough_change(study: Study, changes: NDArray[np.float64]) -> None:
    if (changes < (min_cell := study.privacy.min_cell)).any():
        raise UserError(
            "The patients, or those of a training set or a fold, differ from an earlier run's in fewer than [privacy] "
            f"min_cell = {min_cell} patients, whom the difference between the two would show. Wait until more have "
            "changed, go back to the earlier data and settings, or set [privacy] epsilon. If only [evaluation] has "
            "changed, use another seed. Then start a new run."
        )


def usable_folds(job: Job) -> list[int]:
    """Those to train without. The final model's sums less one fold's are those of that fold's test patients.

    A site that is too small to be left out says so by an empty fold. Such sites together are a difference too.
    """
    study, min_cell, edges = job.study, job.study.privacy.min_cell, job.edges

    def events(what: str, selection: Selection) -> NDArray[np.float64]:
        """Patients, events, and any competing events."""
        counts = job.remember(f"counts for {what}", partial(count, job.ask, edges, [selection]))[0]
        return np.append(counts.sum(axis=1).max(axis=0)[1], counts.max(axis=0).sum(axis=0)[0:4:3])

    def few(counts: NDArray[np.float64]) -> bool:
        return bool(((counts > 0) & (counts < min_cell)).any())

    of_folds = np.array([events(f"test fold {test.fold + 1}", test) for test in tests(study)])
    if not study.evaluation.leave_site_out:
        if few(of_folds[:, 1:]):
            which = "events" if few(of_folds[:, 1]) else "competing events"
            raise UserError(
                f"[evaluation] folds = {study.folds} leaves a fold with fewer than [privacy] min_cell = {min_cell} "
                f"{which}, which the difference between two models would show. Use fewer folds."
            )
        return list(range(study.folds))
    everyone = events("the training patients", EVERYONE)
    usable = sorted(np.flatnonzero(of_folds[:, 0]).tolist(), key=lambda fold: -of_folds[fold, 1])
    while usable and few(everyone - of_folds[usable].sum(axis=0)):
        usable.pop()
    if not usable:
        raise UserError(
            f"[evaluation] leave_site_out: no site has [privacy] min_cell = {min_cell} events and leaves as many at "
            "the others. Use folds or test_fraction instead."
        )
    return sorted(usable)
