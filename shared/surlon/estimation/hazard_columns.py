"""Which of the table's columns the hazard ratios use, and how those are centred and scaled."""

import numpy as np

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation.job import Job
from surlon.estimation.scaling import fit_inputs
from surlon.features.covariates import Covariates
from surlon.features.question import Question
from surlon.features.scaling import Scaling
from surlon.questions.all_rows import OverAllRows
from surlon.questions.differences import LookalikeCounts
from surlon.survival.cox import RiskSets


def analysed_columns(job: Job, trained: Scaling, sets: RiskSets) -> tuple[Covariates, tuple[str, ...]]:
    """The prediction model's, unless rows after its landmarks are analysed too. Then also a note on each one lost."""
    study, min_cell = job.study, job.study.privacy.min_cell
    over_all = OverAllRows(landmarks_used=sets.landmarks_used)
    # If few patients have later rows, the two sets of totals would differ by those rows alone.
    if not study.data.stop or (min_cell > 1 and job.ask(over_all).round().min() < min_cell):
        return Covariates.of(trained), ()

    def ask(question: Question) -> Floats:
        if isinstance(question, LookalikeCounts):  # `RowCounts` finds those among the rows that are kept.
            return np.zeros(question.shape(study))
        return job.ask(over_all.replace(question=question))

    plain = study.with_settings(model={"summaries": False})
    scaling, notes, _ = fit_inputs(ask, plain, EVERYONE, sets.distinct_events)
    used = [name for name, gain in zip(study.data.numeric, scaling.table_gain[0], strict=False) if gain]
    # Knots come from each patient's last value, which may vary less than the first.
    splines = {name: own for name, own in (trained.splines | scaling.splines).items() if name in used}
    notes = tuple(note for note in notes if not note.startswith(tuple(f"'{name}' " for name in splines)))
    said = tuple(f"In the hazard ratios, {note.replace('training patient', 'patient')}" for note in notes)
    return Covariates.of(scaling.replace(splines=splines)), said
