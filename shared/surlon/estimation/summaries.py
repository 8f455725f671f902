"""Which summaries of the table's inputs a study uses, and their means and spreads."""

import numpy as np

from surlon.core.arrays import Flags, Floats
from surlon.data.cohort.roles import Selection
from surlon.estimation.knots import Knots
from surlon.estimation.rare_values import lookalikes
from surlon.features.question import Ask
from surlon.features.rounding import rounded_gain, rounded_mean
from surlon.features.scaling import Scaling, gain_of
from surlon.features.summaries import summaries_of, summary_spans
from surlon.features.table import input_of_columns
from surlon.questions.null_model import is_narrow
from surlon.questions.summaries import SummaryCounts, SummarySums
from surlon.study.schema import Study

# With a function of a column for each of its common values, a mix of them would be zero in all but the rare ones.
_CELLS_FOR_A_RANK, _CELLS_FOR_A_BEND = 4, 5
_LEAST_DEPARTURE = 0.05


def fit_summaries(ask: Ask, study: Study, training: Selection, scaling: Scaling, knots: Knots) -> Scaling:
    ranked = knots.cells[:, None] >= _CELLS_FOR_A_RANK
    fitted = summaries_of(study, scaling).replace(knots=knots.values * ranked, scores=knots.scores * ranked)
    question = SummaryCounts(selection=training, scaling=scaling.replace(summaries=fitted))
    counts = question.split(study, np.rint(ask(question)))
    common = _common_enough(study, scaling, knots, counts)
    fitted = fitted.replace(gain=1.0 * np.concatenate([common[name] for name in summary_spans(study)]))

    seen, *sums = ask(SummarySums(selection=training, scaling=scaling.replace(summaries=fitted)))
    mean, square = sums / np.maximum(seen, 1)
    behind = seen / len(study.prediction.landmarks)
    gain = rounded_gain(study, gain_of(np.sqrt(np.maximum(square - mean**2, 0)), 1e-4), behind)
    scored = _affordable(study, scaling, gain > 0, counts["patients"].max())
    fitted = fitted.replace(mean=rounded_mean(study, mean, gain, behind), gain=gain, scored=scored)
    return scaling.replace(summaries=fitted)


def _common_enough(study: Study, scaling: Scaling, knots: Knots, counts: dict[str, Floats]) -> dict[str, Flags]:
    """For each summary, the inputs in which it sets `min_cell` patients apart from what the others give."""
    min_cell, inputs = study.privacy.min_cell, len(study.data.inputs)
    used = np.bincount(input_of_columns(study), scaling.table_gain[0], inputs) > 0

    def distinct(common: Flags, differing: Floats) -> Flags:
        if not SummaryCounts.compares(study):
            return np.zeros(inputs, bool)
        kept = np.append(scaling.table_gain[0] > 0, used & common)
        kept[list(lookalikes(SummaryCounts.pairs(study), differing.min(axis=0) < min_cell, ~kept))] = False
        return kept[-inputs:]

    below, above, beyond_the_ends, uneven, *inside = counts["extremes"]
    cells, (rank_departs, bend_departs) = knots.cells, _departures(scaling, knots) >= _LEAST_DEPARTURE
    # Without ranks a column has so few values that one course of them could be a single patient's.
    extremes = (cells >= _CELLS_FOR_A_RANK) & (np.min([below, above, *inside], axis=0) >= min_cell)
    extremes &= (beyond_the_ends == 0) | (beyond_the_ends >= min_cell)
    # A spline takes their place. Beside it, they could make a mix that is zero in all but a few patients.
    plain = np.array([name not in scaling.splines for name in study.data.numeric], bool)
    return {
        "rank": (cells >= _CELLS_FOR_A_RANK) & rank_departs & plain,
        "bend": (cells >= _CELLS_FOR_A_BEND) & bend_departs & plain,
        "missing": distinct(counts["missing"] >= min_cell, counts["unlike gaps"]),
        "count": distinct(counts["measurements"].min(axis=0).max(axis=0) >= min_cell, counts["unlike counts"][:1]),
        "lowest": extremes,
        "highest": extremes,
        "mean": extremes & (uneven >= min_cell),
        "mean bend": extremes & (uneven >= min_cell) & (cells >= _CELLS_FOR_A_BEND),
    }


def _departures(scaling: Scaling, knots: Knots) -> Floats:
    """(2, numeric columns) at the common values, the rank's distance from a line in the level, and the bend's in both.

    Were it near, the difference would be zero in all but the few patients with other values.
    """
    found = np.full((2, len(knots.values)), np.inf)
    for column, values in enumerate(knots.common):
        level = (values - scaling.table_mean[column]) * scaling.table_gain[0, column]
        rank = np.interp(values, knots.values[column], knots.scores[column])
        for own in (level, np.arcsinh(level)) if len(values) else ():
            terms = np.column_stack([np.ones(len(own)), own, rank, rank**2])
            for row, term in enumerate((2, 3)):
                rest = terms[:, term] - terms[:, :term] @ np.linalg.lstsq(terms[:, :term], terms[:, term])[0]
                found[row, column] = min(found[row, column], rest.std())
    return found


def _affordable(study: Study, scaling: Scaling, varying: Flags, patients: float) -> Flags:
    """The summaries that the linear score takes: each kind that leaves the table narrow.

    Cross-validation could choose a penalty for more, but a small cohort loses more by their noise than it gains.
    """
    scored = np.zeros_like(varying)
    for span in summary_spans(study).values():
        added = scored.sum() + varying[span].sum()
        if is_narrow(patients, int(np.count_nonzero(scaling.table_gain)) + added, scaling.table_gain.size + added):
            scored[span] = varying[span]
    return scored
