"""Sums over two sets of patients that are nearly the same would show the few between them. Checked before any is."""

from dataclasses import replace
from functools import partial

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.errors import UserError
from surlon.core.lockstep import map_together
from surlon.data.cohort.roles import EVERYONE, Selection, tests, trainings
from surlon.estimation.job import Job
from surlon.estimation.small_counts import is_few
from surlon.features.question import Ask
from surlon.questions.differences import ChangedPatients
from surlon.questions.follow_up import count
from surlon.study.schema import Study
from surlon.survival.cox import censored_after, intervals_hiding_the_censored

_SPARE = 1.6
"""Folds differ in size by chance, so the mean fold needs this many times `min_cell`."""


def changes_since_earlier_runs(ask: Ask, *, trains: bool) -> Floats:
    """The different counts that are not zero."""
    changed = ask(ChangedPatients(trains=trains)).round()
    return np.unique(changed[changed > 0])


def require_enough_change(study: Study, changes: Floats) -> None:
    if (changes < (min_cell := study.privacy.min_cell)).any():
        raise UserError(
            "The patients, or those of a training set or a fold, differ from an earlier run's in fewer than [privacy] "
            f"min_cell = {min_cell} patients, whom the difference between the two would reveal. Wait until more have "
            "changed, go back to the earlier data and settings, or set [privacy] epsilon. If only [evaluation] has "
            "changed, use another seed. Then start a new run."
        )


def jobs_of(whole: Job) -> list[Job]:
    """One for each model to train. The final model's sums less one fold's are those of that fold's test patients."""
    study, jobs = whole.study, [replace(whole, training=training) for training in trainings(whole.study)]
    if not study.folds or study.is_private:
        return jobs
    counts = np.array(map_together(lambda test: _counts(whole, f"test fold {test.fold + 1}", test), tests(study)))
    if study.evaluation.leave_site_out:
        return [jobs[fold] for fold in (*_sites_to_leave_out(whole, counts), -1)]

    min_cell, sizes = study.privacy.min_cell, _by_ending(counts)
    scores_competing = not is_few(sizes[:, 1], min_cell).any()
    intervals = intervals_hiding_the_censored(counts if scores_competing else counts[..., :3], min_cell)
    seen = _by_ending(censored_after(counts, intervals or counts.shape[-2]))
    if ((sizes[:, 0] > 0) & (seen[:, 0] < min_cell)).any():
        which = "events" if is_few(sizes[:, 0], min_cell).any() else "events and as many patients without"
        fewer = min(min(sizes[:, 0].sum(), sizes.sum() / 2) // (_SPARE * min_cell), study.folds - 1)
        remedy = f"Use fewer folds, such as {fewer:.0f}" if fewer > 1 else "Use fewer folds, or test_fraction"
        raise UserError(
            f"[evaluation] folds = {study.folds} leaves a fold with fewer than [privacy] min_cell = {min_cell} "
            f"{which}, which the difference between two models would reveal. {remedy}."
        )
    scores_competing &= not is_few(seen[:, 1], min_cell).any()
    # The folds' sums add up to everyone's, so the final model sees the later events only if they are many.
    own = intervals_hiding_the_censored(counts.sum(axis=0), min_cell) or counts.shape[-2]
    later = (_by_ending(censored_after(counts, own)) - seen).sum(axis=0)[:2]
    final = replace(jobs[-1], intervals=intervals if is_few(later, min_cell).any() else None)
    return [*(replace(job, intervals=intervals, scores_competing=scores_competing) for job in jobs[:-1]), final]


def _counts(job: Job, what: str, selection: Selection) -> Floats:
    return job.remember(f"counts for {what}", partial(count, job.ask, job.edges, [selection]))[0]


def _sites_to_leave_out(whole: Job, counts: Floats) -> list[int]:
    """A site that is too small says so by an empty fold. Such sites together are a difference too."""
    min_cell, sizes = whole.study.privacy.min_cell, _by_ending(counts)
    everyone = _by_ending(_counts(whole, "the training patients", EVERYONE))
    usable = sorted(np.flatnonzero(sizes[:, 0]).tolist(), key=lambda fold: -sizes[fold, 0])
    while usable and is_few(everyone - sizes[usable].sum(axis=0), min_cell).any():
        usable.pop()
    if not usable:
        raise UserError(
            f"[evaluation] leave_site_out: no site has [privacy] min_cell = {min_cell} events and censored patients, "
            "and leaves as many at the others. Use folds or test_fraction instead."
        )
    return sorted(usable)


def _by_ending(counts: Floats) -> Floats:
    """(…, 3) at least so many patients end in the event, in a competing one, and censored."""
    events, competing = counts[..., 0], counts[..., 3:4].sum(-1)
    return np.stack([events, competing, counts[..., 1] - events - competing], axis=-1).max(axis=-3).sum(axis=-2)
