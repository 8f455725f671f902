"""Comparisons and the scikit-learn estimator, with competing events, delayed entry and splines."""

from dataclasses import dataclass

import numpy as np
import pytest

import surlon
from surlon.core.errors import UserError
from surlon.survival.forecast import Forecast
from surlon_sim import FederatedSurvival, Variant, compare
from surlon_sim.comparison.references import fit_reference
from training import clinic


@dataclass
class NetRisk:
    proportional: bool = True

    def forecast(self, records, at, device):
        assert records.competing is None and records.entry is None
        return Forecast(records.numeric[:, 0], lambda ahead: np.exp(-np.outer(np.ones(len(records)), ahead)))


def net_risk(study, records):
    return NetRisk()


def test_a_librarys_models_of_the_two_causes_give_the_cumulative_incidence():
    frame, study = clinic.cohort(600), clinic.study()
    records = surlon.read_records(study, frame)
    found = fit_reference("lifelines-cox", study, records).forecast(records, 0.0)
    risk, competing = (each[records.patients.astype(int)] for each in clinic.true_risks(frame, 10))
    net = clinic.true_risks(frame, 10, competing=0)[0]
    for curves, truth in ((found.risk, risk), (found.survival, 1 - risk - competing)):
        own = curves(np.array([10.0]))[:, 0]
        assert abs(own.mean() - truth.mean()) < (net - risk).mean() / 3 and np.corrcoef(own, truth)[0, 1] > 0.9


def test_a_forecast_without_the_incidence_is_refused():
    with pytest.raises(UserError, match="no `incidence`"):
        compare(clinic.study(late=True), [Variant("mine", fit=net_risk)], data=clinic.cohort(200, late=True), folds=2)


def test_with_delayed_entry_a_library_is_refused_and_a_dropped_column_takes_its_spline_along():
    study = clinic.study(late=True, model={"splines": ["a", "b"]}, evaluation={"leave_site_out": True})
    variants = [Variant("both"), Variant("b alone", {"data": {"numeric": ["b"]}})]
    found = compare(study, variants, data=clinic.cohort(700, late=True), references=["forest"])
    failures = found.runs.groupby("variant")["failure"].first()
    assert "before their [data] entry" in failures["forest"] and not failures["both"] + failures["b alone"]
    assert set(found.runs["held_out"]) == set(clinic.LEVELS)
    auc = found.summary.set_index(["metric", "variant"]).loc["auc", "mean"]
    assert auc["both"] > auc["b alone"] > 0.5


def coded(frame, **codes):
    return np.rec.fromarrays([frame["status"].map(codes).to_numpy(), frame["time"]], names="status,time")


def test_the_estimator_reads_scikit_survivals_codes_when_told_the_event():
    frame = clinic.cohort(800)
    X, y = frame[["a", "b"]], coded(frame, censored=0, death=1, event=3)
    estimator = FederatedSurvival(horizons=[10], time_unit="years", event_of_interest=3).fit(X, y)
    risk, competing = clinic.true_risks(frame, 10)
    incidence, survival = estimator.predict_cumulative_incidence_function(X), estimator.predict_survival_function(X)
    assert np.abs([curve(10) for curve in incidence] - risk).mean() < 0.04
    assert np.abs([curve(10) for curve in survival] - (1 - risk - competing)).mean() < 0.04
    metrics = pytest.importorskip("sksurv.metrics")
    expected = metrics.concordance_index_censored(y["status"] == 3, y["time"], estimator.predict(X))[0]
    assert estimator.score(X, y) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("event", "censored", "message"),
    [(None, 0, "set event_of_interest"), (4, 0, "is never 4"), (0, 0, "1 or more"), (1, -1, "0 or more")],
)
def test_the_estimator_never_guesses_what_codes_mean(event, censored, message):
    frame = clinic.cohort(50)
    with pytest.raises(ValueError, match=message):
        FederatedSurvival(event_of_interest=event).fit(frame[["a"]], coded(frame, censored=censored, event=1, death=2))
