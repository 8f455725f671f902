import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index

import surlon
from surlon.core.errors import RunError, UserError
from surlon.estimation.checkpoint import Checkpoint
from surlon_server.run import run_study
from surlon_sim import demo, simulate
from surlon_sim.in_process import federate
from training import small

BRIEF = {"max_steps": 8}


def concordance(model, frame):
    rows = surlon.predict(model, frame, 8, 6).set_index("patient").join(frame.groupby("id").last())
    rows = rows[rows.end > 8]
    return concordance_index(rows.end, -rows.risk_score, rows.died)


def test_the_network_learns_what_a_linear_score_cannot():
    train, fresh = (small.table(600, seed, risk=lambda a, b: 1.5 * a * b) for seed in (0, 1))
    study = small.study(evaluation={"test_fraction": 0}, simulation={"sites": 2})
    assert concordance(simulate(study.with_settings(model={"kind": "cox"}), data=train).model, fresh) < 0.56
    assert concordance(simulate(study, data=train).model, fresh) > 0.64


def test_early_stopping_keeps_the_network_out_when_there_is_nothing_to_learn():
    run = simulate(small.study(), data=small.table(200, risk=lambda a, b: 0))
    assert run.model.predictor.network_weight == 0
    assert any("no better than chance, so the model is its linear score" in note for note in run.summary.notes)
    assert len(run.summary.curves[0].points) < 100


@pytest.mark.parametrize("linear_path", [True, False])
@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedadam"])
def test_weight_aggregation_learns(strategy, linear_path):
    training = {"strategy": strategy, "max_steps": 20, "penalizer": 0.01}
    model = {"linear_path": False} if not linear_path else {"kind": "cox"}
    run = simulate(small.study(training=training, model=model, simulation={"sites": 2}), data=small.table(250))
    assert concordance(run.model, small.table(300, seed=1)) > 0.66


def test_exact_does_not_depend_on_the_partition_and_a_seed_repeats():
    study = small.scan_study(training=BRIEF | {"batch_size": 50}, model={"linear_path": False, "smoothness": 4})
    study = study.with_settings(training={"penalizer": 0.1})
    records = small.with_scans(study, small.table())
    cohort = records.take(np.flatnonzero(records.at_risk(8)))

    def survival(**settings):
        return simulate(study.with_settings(**settings), data=records).model.forecast(cohort, 8).survival([12])

    pooled = survival(simulation={"sites": 1})
    assert np.ptp(pooled) > 0.05
    np.testing.assert_array_equal(survival(simulation={"sites": 1}), pooled)
    np.testing.assert_allclose(survival(simulation={"sites": 5, "partition": "follow_up"}), pooled, atol=1e-4)
    assert np.abs(survival(seed=1, simulation={"sites": 1}) - pooled).max() > 0.01


@pytest.mark.parametrize("strategy", ["exact", "fedavg"])
def test_awkward_sites_and_batches(strategy):
    """One patient, no events, nobody at any landmark, time zero, an absurd value, and batches without an event."""
    frame = small.table(120)
    number = frame.id.str[1:].astype(int)
    frame["site"] = np.select([number == 0, frame.died == 0, frame.end <= 4], ["one", "no events", "early"], "rest")
    frame.loc[number == 1, ["end", "a"]] = 0, 1e9
    frame.loc[number == 2, ["end", "a"]] = 30, 1e9
    training = BRIEF | {"strategy": strategy, "batch_size": 4, "penalizer": 0.1}
    run = simulate(small.study(data={"site": "site"}, training=training, privacy={"min_cell": 1}), data=frame)
    assert len(run.summary.sites) == 4
    assert surlon.predict(run.model, frame, 8).survival.between(0, 1).all()


def test_folds_evaluate_everyone_and_the_model_is_a_refit(tmp_path):
    frame, study = small.table(), small.study(model={"kind": "cox"})
    run = simulate(study.with_settings(evaluation={"folds": 3}), tmp_path / "run", data=frame)
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        "model",
        "metrics.csv",
        "baseline.csv",
        "report.html",
        "figures",
        "calibration.csv",
        "model_card.md",
        "table1.csv",
        "equation.csv",
        "coefficients.csv",
        "coefficient_details.csv",
        "model_tests.csv",
        "decision_curves.csv",
    }
    metrics = pd.read_csv(tmp_path / "run" / "metrics.csv").query("scope == 'global' and metric == 'auc'")
    assert sorted(set(metrics.patients)) == sorted(run.summary.flow.patients)
    on_everyone = simulate(study.with_settings(evaluation={"test_fraction": 0}), data=frame)
    np.testing.assert_array_equal(run.model.predictor.linear, on_everyone.model.predictor.linear)
    baseline = pd.read_csv(tmp_path / "run" / "baseline.csv")
    assert list(baseline) == ["scope", "landmark", "time", "cumulative_hazard"]
    assert baseline.groupby(["scope", "landmark"]).cumulative_hazard.is_monotonic_increasing.all()


def test_a_run_never_overwrites_another(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="never overwrites"):
        simulate(small.study(), tmp_path, data=small.table())
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(("strategy", "rate"), [("exact", 1e40), ("fedavg", 1e30)])
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_model(strategy, rate, tmp_path):
    frame = small.table()
    study = small.study(
        training={"learning_rate": rate, "network_penalizer": 0, "strategy": strategy, "penalizer": 0.1}
    )
    with pytest.raises(RunError, match=r"not finite at step \d+ .* last good model"):
        simulate(study, tmp_path, data=frame)
    assert concordance(tmp_path / "model", frame) > 0.6


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"prediction": {"landmarks": [4, 600]}}, {}, "at 600, fewer than"),
        ({}, {"died": 0}, "no training patient has the event"),
        ({"data": {"numeric": [], "categorical": {}}}, {}, "no inputs"),
        ({"data": {"numeric": [], "categorical": {"arm": ["x"]}}}, {"arm": "x"}, "no inputs"),
        ({"data": {"include": {"a": {"min": 99}}}}, {}, r"left out \(not eligible: 150\)"),
        ({"training": {"batch_size": 8}}, {}, "batch_size = 8 .* Raise it to 40"),
    ],
)
def test_a_study_that_cannot_be_trained_says_why(settings, change, message):
    with pytest.raises(UserError, match=message):
        simulate(small.study(**settings), data=small.table().assign(**change))


def test_a_model_of_fewer_than_min_cell_events_is_refused():
    frame, study = small.table(), small.study(model={"kind": "cox"}, evaluation={"test_fraction": 0})
    dying = frame.id[(frame.died == 1) & (frame.end > 8) & (frame.month <= 4)].unique()
    simulate(study, data=frame.assign(died=frame.id.isin(dying[:10]).astype(int)))
    with pytest.raises(UserError, match="min_cell = 10 training patients have the event"):
        simulate(study, data=frame.assign(died=frame.id.isin(dying[:9]).astype(int)))


def test_a_test_fold_of_fewer_than_min_cell_events_is_refused():
    with pytest.raises(UserError, match=r"folds = 5 leaves a fold with fewer than .* Use fewer folds"):
        simulate(small.study(model={"kind": "cox"}, evaluation={"folds": 5}), data=small.table(60))


def test_a_network_that_never_improved_is_called_unreliable():
    training = {"max_steps": 1, "penalizer": 0, "learning_rate": 10}
    run = simulate(small.study(model={"linear_path": False}, training=training), data=small.table(200))
    assert any("should not be relied on" in note for note in run.summary.notes)


@pytest.mark.parametrize("study_of", [small.study, small.scan_study])
def test_a_run_names_no_part_that_its_model_lacks(study_of):
    study = study_of(model={"kind": "cnn-lstm"}, training={"max_steps": 1, "penalizer": 0.1}, simulation={"sites": 1})
    table = small.table(250)
    summary = simulate(study, data=small.with_scans(study, table) if study.scan_channels else table).summary
    assert not any("linear score" in name for name in summary.chosen)
    assert any("has no CNN" in note for note in summary.notes) == (not study.scan_channels)


def test_starting_from_an_earlier_run_keeps_what_its_network_learnt():
    train, fresh = (small.table(600, seed, risk=lambda a, b: 1.5 * a * b) for seed in (0, 1))
    study = small.study(evaluation={"test_fraction": 0}, training={"penalizer": 0.1})
    sites, earlier = {"only": surlon.read_records(study, train)}, Checkpoint()

    class Heir(Checkpoint):
        def inherited(self, key, kind):
            return earlier._load(key, kind).state

    federate(study, sites, lambda federation, _: run_study(study, federation, earlier, None))
    brief = study.with_settings(training={"max_steps": 2})
    run = federate(brief, sites, lambda federation, _: run_study(brief, federation, Heir(), None))
    assert concordance(run.model, fresh) > 0.64


def test_columns_that_cannot_be_used_are_named():
    frame = small.table().assign(a=0.1)
    frame.loc[frame.id > "p0005", "b"] = np.nan
    run = simulate(small.study(model={"kind": "cox"}), data=frame)
    assert "'b' is not used: fewer than 10" in run.summary.notes[0]
    assert "'a' is not used: it is the same" in run.summary.notes[1]
    assert run.model.predictor.scaling.table_mean[1] == 0, "the mean of a few patients must not be released"


def test_the_demo_leaves_a_study_that_runs(tmp_path):
    comparison = demo(tmp_path, patients=450).set_index("training")
    model = surlon.load_model(tmp_path / "run/model")
    assert model.study.model.kind == "surlonformer"
    assert comparison.auc["Federated, exact"] > comparison.auc.filter(like="alone").max() + 0.1
    assert len(comparison) == 7
    assert comparison.auc["Federated, exact"] == pytest.approx(comparison.auc["All records pooled"], abs=1e-3)
    assert surlon.load_study(tmp_path / "study.toml").data.path == tmp_path / "visits.csv"
    assert str(tmp_path) not in (tmp_path / "run/model/model.json").read_text()
