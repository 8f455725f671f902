"""No two totals of the table, and no mix of one total's features, may differ by a few patients alone."""

import numpy as np
import pandas as pd
import pytest

import surlon
from disclosure.totals import COLUMNS, cohort, of_kind, overheard, study_of
from surlon.features.design import Design
from surlon.features.moments import FeatureSums, InputSquares, InputSums
from surlon.questions.summaries import RankCounts

EVERYONE = {"evaluation": {"test_fraction": 0}}
ADDITIVE = {"model": {"summaries": True}}


def test_one_patients_extra_visit_is_in_no_total():
    table = cohort(120).assign(day=5)
    study = study_of(data={"visit_time": "day"}, prediction={"landmarks": [7]}, **EVERYONE)
    earlier = table[:1].assign(day=0, **dict.fromkeys(COLUMNS, 1.5))
    one, two = (overheard(study, each) for each in (table, pd.concat([earlier, table])))
    for kind in (InputSums, InputSquares, FeatureSums):
        np.testing.assert_allclose(of_kind(one, kind)[0][1], of_kind(two, kind)[0][1], atol=1e-9)


def largest_leverage(study, table):
    """1 if some mix of the features is zero in all patients but one. A gradient along it is that patient's own."""
    scaling = of_kind(overheard(study, table), FeatureSums)[-1][0].scaling
    records = surlon.read_records(study, table)
    features = np.pad(
        Design(study, scaling).matrix(records, records.offsets[1:] - 1), ((0, 0), (0, 1)), constant_values=1
    )
    return (features * np.linalg.pinv(features, 1e-10).T).sum(1).max()


@pytest.mark.parametrize("min_cell", [1, 10], ids=["weakened", "default"])
@pytest.mark.parametrize("rare", ["gap", "gaps apart", "flagged gap", "grade"])
def test_no_mix_of_the_summaries_is_one_patients(min_cell, rare, monkeypatch):
    table, patient = cohort(300), np.arange(300)
    if rare == "gap":
        table.loc[0, "a"] = np.nan
    elif rare == "gaps apart":
        table.loc[:40, "a"] = table.loc[:41, "b"] = np.nan
    elif rare == "flagged gap":
        table.loc[:40, "a"], table["b"] = np.nan, 1 * (patient > 41)
    else:
        table["a"] = np.where(patient == 0, 3, patient % 3)
        for name in ("_CELLS_FOR_A_RANK", "_CELLS_FOR_A_BEND") if min_cell == 1 else ():
            monkeypatch.setattr(f"surlon.estimation.summaries.{name}", 3)
            monkeypatch.setattr("surlon.estimation.summaries._LEAST_DEPARTURE", 0)
    assert (largest_leverage(study_of(min_cell, **ADDITIVE, **EVERYONE), table) > 0.99) == (min_cell == 1)


@pytest.mark.parametrize("min_cell", [1, 10], ids=["weakened", "default"])
def test_evenly_spaced_ranks_do_not_single_out_a_rare_grade(min_cell, monkeypatch):
    table = cohort(400)
    table["a"] = np.append(4, np.tile([0, 1, 1, 1, 2, 2, 2, 3], 50)[1:])
    if min_cell == 1:
        monkeypatch.setattr("surlon.estimation.summaries._LEAST_DEPARTURE", 0)
    assert (largest_leverage(study_of(**ADDITIVE, **EVERYONE), table) > 0.99) == (min_cell == 1)


@pytest.mark.parametrize("min_cell", [1, 10], ids=["weakened", "default"])
@pytest.mark.parametrize("grades", [2, 5])
@pytest.mark.parametrize("sign", [1, -1], ids=["lowest", "highest"])
def test_an_extreme_that_all_but_one_patient_share_is_not_summed(min_cell, grades, sign):
    """Everyone else is free of the symptom at some visit."""
    random = np.random.default_rng(0)
    table, symptom = cohort(400), random.integers(grades, size=(4, 400))
    symptom[random.integers(4, size=400), np.arange(400)] = 0
    symptom[:, 0] = grades - 1
    table = pd.concat([table.assign(day=day, a=sign * own) for day, own in enumerate(symptom)])
    study = study_of(min_cell, data={"visit_time": "day"}, prediction={"landmarks": [7]}, **ADDITIVE, **EVERYONE)
    assert (largest_leverage(study, table) > 0.99) == (min_cell == 1 and grades == 5)


def test_rank_counts_do_not_close_in_on_an_outlier():
    table = cohort(400)
    table.loc[0, "a"] = 3.7
    heard = of_kind(overheard(study_of(**ADDITIVE, **EVERYONE), table), RankCounts)
    cuts = np.concatenate([question.cuts[0, question.wanted[0]] for question, _ in heard])
    assert 1 < len(heard) <= 3 and np.diff(np.sort(cuts)).min() < 0.2
    assert cuts[cuts > 3.7].min() - cuts[cuts < 3.7].max() >= 0.5
