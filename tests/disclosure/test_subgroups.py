"""Can the sums of an evaluation, over everyone and over subgroups, be combined into a sum over a few patients?"""

import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp

from benchmarks.known_outcomes import outcome_cohort, outcome_model, outcome_study
from benchmarks.known_risk import EVERYONE, summed
from surlon.estimation import rankings
from surlon.estimation.evaluation import evaluate_held_out
from surlon.features.workspace import Workspace
from surlon.questions.evaluation import PredictionSums
from surlon.questions.follow_up import shared_grid
from surlon.questions.scored_cohorts import scored_cohorts
from surlon.survival.metrics.subgroups import level_groupings

MIN_CELL = 10


def summed_sets(records, subgroups):
    """(sums, patients) who is in each sum of predictions that an evaluation asks for."""
    study = outcome_study(MIN_CELL, evaluation={"subgroups": subgroups, "thresholds": [0.2, 0.21, 0.5]})
    model, ask, sets = outcome_model(study), summed(study, [records]), []
    (cohort,) = scored_cohorts(Workspace(study, records), model, EVERYONE)

    def listening(question):
        for ranking in question.rankings if isinstance(question, PredictionSums) else ():
            group = np.full(len(records), -1)
            group[cohort.members(ranking.level)] = ranking.group(cohort)
            sets.extend(group == np.arange(ranking.groups)[:, None])
        return ask(question)

    found = evaluate_held_out(listening, study, model, EVERYONE, shared_grid(ask, study))
    return np.array(sets, float), sum(own.find("brier", 0, 24).value is not None for own in found.subgroups.values())


def fewest_isolated(sets):
    """The fewest patients left in any sum of the sets with signs, by integer programming."""
    atoms, sizes = np.unique(sets.T, axis=0, return_counts=True)
    one, (count, sums) = np.eye(len(atoms)), atoms.shape
    # Each atom's coefficient is up − down, of which at most one is 1, and some atom's is +1.
    rules = [
        LinearConstraint(np.hstack([atoms, -one, one]), 0, 0),
        LinearConstraint(np.hstack([0 * atoms, one, one]), 0, 1),
        LinearConstraint(np.repeat([0, 1, 0], [sums, count, count]), 1, np.inf),
    ]
    bounds = Bounds(np.repeat([-2, 0], [sums, 2 * count]), np.repeat([2, 1], [sums, 2 * count]))
    return round(milp(np.r_[np.zeros(sums), sizes, sizes], constraints=rules, integrality=1, bounds=bounds).fun)


def cohort(case):
    records = outcome_cohort(160, len(case))
    sex, stage = records.categorical.T
    if case == "a few missing":
        sex[:3] = -1
    elif case == "lookalike columns":
        stage[:] = np.where(np.arange(160) < 4, 2, sex)
        stage[stage == 2] = 1 - sex[stage == 2]
    elif case == "follows the score":
        sex[:] = records.numeric[:, 0] > 0
    return records


@pytest.mark.parametrize("case", ["plain", "a few missing", "lookalike columns", "follows the score"])
def test_no_difference_rests_on_few_patients(case, monkeypatch):
    sets, shown = summed_sets(cohort(case), ["sex", "stage"])
    assert shown >= 2
    assert fewest_isolated(sets) >= MIN_CELL

    def only_large_groups(whole, counts, columns, min_cell):
        levels = level_groupings(whole, counts, columns, 1)
        large = (level for level, (own,) in levels.items() if own.sizes.sum() >= min_cell)
        return {level: [levels[level][0].coarser(min_cell, min_cell)] for level in large}

    monkeypatch.setattr(rankings, "level_groupings", only_large_groups)
    weak = summed_sets(cohort(case), ["sex", "stage"])[0]
    assert weak.sum(1).min() >= MIN_CELL > fewest_isolated(weak)
