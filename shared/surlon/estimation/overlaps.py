"""Sums over two sets of patients that are nearly the same would show the few between them. Checked before any is."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.data.cohort.roles import tests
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


def require_full_folds(job: Job) -> None:
    """The final model's sums less one fold's are those of that fold's test patients."""
    min_cell, edges = job.study.privacy.min_cell, job.edges
    for test in tests(job.study):
        counts = job.remember(f"counts for test fold {test.fold + 1}", partial(count, job.ask, edges, [test]))
        if 0 < counts[0, ..., 0].max(axis=0).sum() < min_cell:
            raise UserError(
                f"[evaluation] folds = {job.study.evaluation.folds} leaves a fold with fewer than [privacy] min_cell = "
                f"{min_cell} events, which the difference between two models would show. Use fewer folds."
            )
