import json
from collections import Counter

import numpy as np
import pytest
from lifelines import CoxPHFitter

from privacy.made_up import ordinary_patients, records_of, scan_study, table, table_study
from surlon.core.errors import UserError
from surlon.data.cohort.reading import read_records
from surlon.privacy import release as releasing
from surlon.privacy.release import Gaussian
from surlon.questions.bounded import blank_predictor
from surlon.workflows.prediction import predict
from surlon_sim.simulation import simulate

ONE_SITE = {"sites": 1}


def weights_of(model):
    return model.predictor.linear * model.predictor.scaling.table_gain[0] * model.predictor.scaling.feature_gain


@pytest.mark.parametrize("strategy", ["exact", "fedavg", "fedprox", "fedadam"])
def test_every_strategy_learns_and_draws_exactly_the_noise_in_privacy_json(strategy, tmp_path, monkeypatch):
    drawn, noised, with_noise = Counter(), Gaussian.noised, releasing.with_noise

    def counted(release, total):
        def noted(values, deviation):
            drawn[release.name, deviation] += 1
            return with_noise(values, deviation)

        monkeypatch.setattr(releasing, "with_noise", noted)
        return noised(release, total)

    monkeypatch.setattr(Gaussian, "noised", counted)
    if strategy != "exact":
        monkeypatch.setattr("surlon.reports.folder.write_report", lambda *arguments: None)
    study = table_study(training={"strategy": strategy}, simulation={"sites": 2})
    run = simulate(study, tmp_path, data=table(600))
    # The Cox estimate on these training patients. The true weights are 1 and −0.5.
    np.testing.assert_allclose(weights_of(run.model), [1.114, -0.461], atol=0.15)
    releases = json.loads((tmp_path / "privacy.json").read_text())["releases"]
    assert drawn == {(r["name"], r["sensitivity"] * r["noise_multiplier"]): 2 * r["steps"] for r in releases}
    assert set(run.metrics.scope) == {"global"}
    if strategy == "exact":
        assert "Differential privacy was on" in (tmp_path / "report.html").read_text()
        survival = predict(tmp_path / "model", table(50, 1), horizons=[3, 6, 12]).survival.to_numpy().reshape(50, 3)
        assert ((survival > 0) & (survival < 1)).all() and (np.diff(survival) < 0).all()


@pytest.mark.parametrize("local_epochs", [2, 6], ids=["30 rounds", "10 rounds"])
def test_without_noise_fedadam_ends_where_exact_descent_does(local_epochs, monkeypatch):
    monkeypatch.setattr(releasing, "with_noise", lambda values, deviation: values)
    exact, fedadam = (
        weights_of(simulate(table_study(training=training, simulation={"sites": 2}), data=table(600)).model)
        for training in ({}, {"strategy": "fedadam", "local_epochs": local_epochs})
    )
    np.testing.assert_allclose(fedadam, exact, atol=0.04)


def test_with_a_vast_budget_the_model_is_the_pooled_cox_model():
    frame, privacy = table(3000), {"epsilon": 100, "expected_patients": 3000}
    model = simulate(
        table_study(privacy=privacy, evaluation={"test_fraction": 0}, simulation=ONE_SITE), data=frame
    ).model
    reference = CoxPHFitter().fit(frame.drop(columns="id"), "time", "event")
    np.testing.assert_allclose(weights_of(model), reference.params_, atol=0.05)
    survival = model.forecast(read_records(model.study, new := table(9, 1)), 0).survival(np.array([6, 12]))
    np.testing.assert_allclose(survival, reference.predict_survival_function(new, [6, 12]).T, atol=0.025)


@pytest.mark.parametrize(
    "settings",
    [
        {"training": {"max_steps": 3}},
        {"training": {"max_steps": 3, "strategy": "fedadam"}, "model": {"kind": "promise"}},
        {"training": {"max_steps": 3, "strategy": "fedavg"}, "model": {"linear_path": False}},
    ],
    ids=["surlonformer", "promise", "no linear score"],
)
def test_networks_train_privately(settings):
    study = scan_study(privacy={"train_network": True if "linear_path" not in settings.get("model", {}) else None})
    study = study.with_settings(simulation=ONE_SITE, **settings)
    model = simulate(study, data=(records := records_of(ordinary_patients(40)))).model
    assert (model.predictor.network != blank_predictor(study).network).mean() > 0.9
    survival = model.forecast(records, 6).survival(np.array([6, 12]))
    assert ((survival >= 0) & (survival <= 1)).all() and (np.diff(survival) <= 0).all()


def test_folds_and_a_given_penalty():
    study = table_study(evaluation={"folds": 2}, training={"penalizer": 5, "l1_ratio": 1}, simulation=ONE_SITE)
    run = simulate(study, data=table(600))
    assert not run.model.predictor.linear.any()
    assert run.summary.evaluation.find("observed_risk", 0, 12).patients == pytest.approx(600, abs=60)


def test_a_cohort_that_is_not_there_gives_a_valid_model_and_a_note():
    run = simulate(table_study(simulation=ONE_SITE), data=table(2).assign(event=0))
    assert np.isfinite(run.model.baseline.cumulative_hazard).all()
    assert any("The plan was made for 600 patients" in note for note in run.summary.notes)
    with pytest.raises(UserError, match="--evaluate asks for exact counts"):
        simulate(table_study(), data=table(2), evaluate=run.model)
