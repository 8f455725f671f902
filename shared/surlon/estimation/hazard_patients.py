"""Whose rows the hazard ratios use, and what may be said of their number."""

from typing import NamedTuple

from surlon.estimation.job import Job
from surlon.features.covariates import AnalysisSet
from surlon.questions.analysis_counts import AnalysisCounts

_LEAST_SHARE_COMPLETE = 0.5


class Chosen(NamedTuple):
    analysis: AnalysisSet
    patients: int
    who: str
    """Such as "201 to 220 training patients"."""
    method: tuple[str, ...]
    notes: tuple[str, ...]
    rounded: bool
    """Whether exact counts would say how many patients have a missing value."""


def choose_patients(job: Job, question: AnalysisCounts) -> Chosen | None:
    """The first candidate whose sums, less those of training, would not be a few patients'."""
    min_cell, candidates = job.study.privacy.min_cell, question.candidates()
    counts = question.split(job.study, job.ask(question).round().astype(int))
    few = f"would differ from those of training by fewer than [privacy] min_cell = {min_cell} patients or events"
    for at, candidate in enumerate(candidates):
        (patients, _, *apart), complete = counts[at].tolist(), counts[at & ~1][0]
        everyone, censored = counts[at | 1][:2].tolist()
        # Table 1 has everyone's total, which less that of the events is the censored patients'.
        apart.append(censored * (candidate.selection != question.analysis.selection))
        if patients < _LEAST_SHARE_COMPLETE * everyone or any(0 < count < min_cell for count in apart):
            continue
        method, lost = [], _bounds(everyone - patients, min_cell)
        if patients < everyone:
            method.append(f"{_between(*lost)} patients with a missing value are left out.")
        elif not candidate.complete:
            why = "fewer than half of the patients would be left" if 2 * complete < everyone else f"the sums {few}"
            method.append(
                "Missing values are set to the mean, which can bias a ratio where many are missing. The incomplete "
                f"rows could not be left out, because {why}."
            )
        who = f"{_between(max(everyone - lost[1], 1), everyone - lost[0])} {'training ' * (at > 1)}patients"
        without_tests = (
            f"The hazard ratios leave out the test patients, because sums with them {few}, which would reveal those "
            "few. To analyse everyone, set [evaluation] folds, which still tests the model, or test_fraction = 0."
        )
        if job.study.data.split:
            without_tests += " Remove [data] split for that."
        return Chosen(candidate, patients, who, tuple(method), (without_tests,) * (at > 1), lost[0] < lost[1])
    return None


def _bounds(count: int, min_cell: int) -> tuple[int, int]:
    """Beside Table 1, the exact number with a missing value would give back a count that the table withholds."""
    if min_cell == 1 or not count:
        return count, count
    width = 2 * min_cell
    below = (count - 1) // width * width
    return below + 1, below + width


def _between(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"
