"""`cox` with `exact` against pooled fits by other libraries."""

import numpy as np
import pandas as pd
import pytest
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.util import Surv

import surlon
from surlon_sim import simulate
from training import small

UNMERGED = {"model": {"kind": "cox"}, "privacy": {"min_cell": 1}, "evaluation": {"test_fraction": 0}}


def assert_equal_to_breslow(rows, inputs, time, event, horizons, landmark=0):
    reference = CoxPHSurvivalAnalysis(ties="breslow", tol=1e-12).fit(inputs, Surv.from_arrays(event, time - landmark))
    difference = rows.risk_score.to_numpy()[:: len(horizons)] - reference.predict(inputs)
    assert np.ptp(difference) < 1e-5
    expected = [curve(horizons) for curve in reference.predict_survival_function(inputs)]
    np.testing.assert_allclose(rows.survival.to_numpy().reshape(-1, len(horizons)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "sites", "columns"),
    [
        (
            "eortc_bladder/bladder0.csv",
            21,
            {"site": "Center", "time": "Surtime", "event": "Status", "numeric": ["Chemo", "Tustat"]},
        ),
        (
            "lung/lung.csv",
            19,
            {"site": "inst", "time": "time", "event": "status", "event_values": [2], "censored_values": [1]}
            | {"numeric": ["age", "sex", "ph.ecog", "ph.karno", "meal.cal", "wt.loss"]},
        ),
    ],
)
def test_real_centres_give_the_pooled_fit(file, sites, columns, real_data):
    horizons = [180, 365, 730]
    prediction = {"landmarks": [0], "horizons": horizons, "time_step": 1}
    data = columns | {"path": real_data / file, "time_unit": "days"}
    run = simulate({"data": data, "prediction": prediction, "training": {"penalizer": 0}} | UNMERGED)
    assert len(run.summary.sites) == sites

    table = pd.read_csv(real_data / file)
    cohort = table[table[columns["time"]] > 0].reset_index(drop=True)
    rows = surlon.predict(run.model, cohort)
    rows = rows.iloc[rows.patient.astype(int).argsort(kind="stable")]
    inputs = cohort[columns["numeric"]].fillna(cohort[columns["numeric"]].mean())
    event = cohort[columns["event"]] == columns.get("event_values", [1])[0]
    assert_equal_to_breslow(rows, inputs.to_numpy(), cohort[columns["time"]], event, horizons)


def last_values(frame, landmark):
    seen = frame[(frame.month <= landmark) & (frame.end > landmark)]
    last = seen.groupby("id").last()
    inputs = np.column_stack([last.a, last.b.fillna(last.b.mean()), last.arm == "y", last.arm == "z"])
    return last, inputs


def test_a_later_landmark_uses_the_last_observed_values():
    frame = small.table()
    study = small.study(prediction={"landmarks": [8], "time_step": 1}, training={"penalizer": 0}, **UNMERGED)
    rows = surlon.predict(simulate(study, data=frame).model, frame)
    last, inputs = last_values(frame, 8)
    assert_equal_to_breslow(rows[rows.patient.isin(last.index)], inputs, last.end, last.died == 1, [6, 12], 8)


@pytest.mark.parametrize("l1_ratio", [0.3, 1])
def test_the_elastic_net_is_glmnets(l1_ratio):
    frame, penalizer = small.table(), 0.12
    training = {"penalizer": penalizer, "l1_ratio": l1_ratio}
    study = small.study(prediction={"landmarks": [8], "time_step": 1}, training=training, **UNMERGED)
    weights = simulate(study, data=frame).model.predictor.linear

    last, inputs = last_values(frame, 8)
    # Coxnet divides the likelihood by the patients, and we by the events.
    reference = CoxnetSurvivalAnalysis(l1_ratio=l1_ratio, alphas=[penalizer * last.died.mean()], tol=1e-14)
    reference.fit((inputs - inputs.mean(0)) / inputs.std(0), Surv.from_arrays(last.died == 1, last.end))
    np.testing.assert_allclose(weights, reference.coef_[:, 0], atol=1e-4)
    assert ((weights == 0) == (reference.coef_[:, 0] == 0)).all()


@pytest.mark.parametrize(
    ("min_cell", "origin", "unit"), [(1, 1000, 1e-9), (1, 1000, 1e12), (10, 1024, 2.0**-30), (10, 1024, 2.0**40)]
)
def test_a_columns_unit_changes_nothing(min_cell, origin, unit):
    """Above min_cell = 1, means and spreads are rounded to a grid that only a power of two leaves in place."""
    frame, study = small.table(), small.study(model={"kind": "cox"}, privacy={"min_cell": min_cell})
    scaled = frame.assign(a=(frame.a + origin) * unit)
    plain, other = (surlon.predict(simulate(study, data=data).model, data).survival for data in (frame, scaled))
    np.testing.assert_allclose(other, plain, atol=1e-6)
