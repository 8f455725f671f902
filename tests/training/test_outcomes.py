"""Training and prediction with competing events, delayed entry and site baselines."""

import numpy as np
import pandas as pd
import pytest

import surlon
from in_r import in_r
from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation.fit import fit_model
from surlon.features.workspace import Workspace
from surlon.questions.follow_up import MOST_DISTINCT_TIMES, count, shared_grid
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import LinearScorer
from surlon.survival.incidence import cumulative_incidence
from surlon_sim import simulate
from training import small
from training.clinic import PLAIN, cohort, study, true_risks

BRIEF = {"training": {"max_steps": 40}, "evaluation": {"test_fraction": 0}}
NEW = cohort(300, seed=9)


def trained(settings, frame):
    job = small.job_of(settings, surlon.read_records(settings, frame))
    return fit_model(job)


def predicted(model, frame, column="risk", **options):
    rows = surlon.predict(model, frame, **options)
    return rows.pivot(index="patient", columns="horizon", values=column).loc[frame["id"].astype(str)].to_numpy()


@pytest.mark.parametrize("seed", range(5))
def test_incidence_is_the_slow_sum_whatever_the_blocks_and_other_horizons(seed):
    random = np.random.default_rng(seed)
    patients, jumps = [3, 20_000][seed % 2], np.sort(random.uniform(0, 10, 40))
    steps, ratios = (
        random.exponential(0.1, (2, 40)) * (random.random((2, 40)) < 0.6),
        random.lognormal(0, 2, (2, patients)),
    )
    curves = [lambda t, c=c: np.exp(-np.outer(ratios[c], (jumps <= t[:, None]) @ steps[c])) for c in range(2)]
    horizons = np.append(random.uniform(0, 12, 4), jumps[15:17])
    alive, slow = np.ones(patients), np.zeros((patients, len(horizons)))
    for time, (own, other) in zip(jumps, steps.T[..., None] * ratios, strict=True):
        after = alive * np.exp(-own - other)
        slow += np.outer((alive - after) * own / np.maximum(own + other, 1e-300), time <= horizons)
        alive = after
    assert cumulative_incidence(*curves, jumps, horizons) == pytest.approx(slow, abs=1e-9)
    assert cumulative_incidence(*curves, jumps, horizons[:1]) == pytest.approx(slow[:, :1], abs=1e-9)


@pytest.mark.parametrize("late", [False, True])
def test_risks_are_those_of_rs_multi_state_cox_model(late):
    frame = cohort(400, late=late)
    model = simulate(study(late=late, **PLAIN), data=frame).model
    expected = in_r(
        """d$state <- factor(d$status, c("censored", "event", "death"))
        fit <- coxph(Surv(entry, time, state) ~ a + b, d, id = id, ties = "breslow")
        aperm(summary(survfit(fit, new, stype = 2, ctype = 1), times = c(3, 10))$pstate, c(3, 2, 1))""",
        d=frame,
        new=NEW[["a", "b"]][:20],
    )
    for column, values in zip(("survival", "risk", "competing_risk"), expected, strict=True):
        assert predicted(model, NEW[:20], column) == pytest.approx(np.array(values), abs=1e-5)


@pytest.mark.parametrize("late", [False, True])
def test_site_baselines_are_those_of_rs_stratified_model(late, tmp_path):
    frame = cohort(500, competing=0, late=late, sites=True)
    simulate(study(competing=False, late=late, model={"baseline": "site"}, **PLAIN), data=frame).model.save(tmp_path)
    expected = in_r(
        """fit <- coxph(Surv(entry, time, status == "event") ~ a + b + strata(site), d, ties = "breslow")
        t(sapply(1:nrow(new), function(i) summary(survfit(fit, new[i, ]), times = c(3, 10))$surv))""",
        d=frame,
        new=NEW[:20],
    )
    assert predicted(tmp_path, NEW[:20], "survival") == pytest.approx(np.array(expected), abs=1e-5)
    rows = surlon.predict(tmp_path, NEW[:3].assign(site=["north", "a new hospital", "east"]), horizons=3)
    assert rows["baseline"].tolist() == ["site", "pooled", "site"]
    unnamed = surlon.predict(tmp_path, NEW[:3].drop(columns="site"), horizons=3)
    assert set(unnamed["baseline"]) == {"pooled"} and unnamed["risk"][1] == rows["risk"][1]


@pytest.mark.parametrize("kind", ["cox", "surlonformer", "promise"])
def test_with_site_baselines_no_model_learns_what_only_tells_the_sites_apart(kind):
    frame = cohort(1500, competing=0)
    frame["b"] = (frame["site"] == "east") + np.random.default_rng(0).normal(0, 0.3, len(frame))
    frame["time"] /= np.where(frame["site"] == "east", 3, 1)
    probe = pd.DataFrame({"id": [0, 1], "a": 0, "b": [0, 1], "site": "south"})

    def effect(baseline):
        model = {"kind": kind, "members": 1, "baseline": baseline}
        run = simulate(study(competing=False, model=model, **BRIEF), data=frame)
        return np.diff(predicted(run.model, probe, "risk_score")[:, 0]).item()

    assert abs(effect("site")) < 0.2 < 0.35 < effect("pooled")


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"kind": "cox"}},
        {"model": {"kind": "cox"}, "training": {"strategy": "fedavg"}},
        {"model": {"kind": "cox"}, "privacy": {"epsilon": 8, "expected_patients": 3000}},
        {"model": {"kind": "surlonformer", "members": 1}},
        {"model": {"kind": "promise", "members": 1}},
        {"model": {"kind": "cnn-lstm", "members": 1}},
    ],
    ids=lambda settings: " ".join(str(value) for table in settings.values() for value in table.values()),
)
@pytest.mark.parametrize("late", [False, True])
def test_every_kind_finds_both_true_risks_and_keeps_them_in_its_folder(settings, late, tmp_path):
    """Ignoring death makes the mean risk at 10 years 0.16 too high, and ignoring entry 0.05 too low."""
    fit = trained(study(late=late, **BRIEF).with_settings(**settings), cohort(5000 if late else 3000, late=late))
    surlon.Model.of(fit.model).save(tmp_path)
    found = [predicted(tmp_path, NEW, column)[:, 1] for column in ("risk", "competing_risk", "survival")]
    assert np.array_equal(found[0], predicted(fit.model, NEW)[:, 1])
    assert sum(found) == pytest.approx(1, abs=1e-9) and np.min(found) >= 0
    for own, true in zip(found, true_risks(NEW, 10), strict=False):
        assert own.mean() == pytest.approx(true.mean(), abs=0.03)
        assert np.abs(own - true).mean() < 0.06


def test_a_few_competing_events_get_no_score_but_still_count():
    frame = cohort(400, competing=0.0006)
    asked, settings = [], study(**BRIEF)
    fit = fit_model(small.job_of(settings, surlon.read_records(settings, frame), asked))
    assert 0 < (frame["status"] == "death").sum() < 10
    assert "Competing event: Fewer than 10 training patients have it" in " ".join(fit.notes)
    assert not fit.model.competing.predictor.linear.any()
    about_death = [type(each).__name__ for each in asked if "competing" in each.pack()[0].replace("competing_", "")]
    assert about_death == ["FollowUpCounts", "RiskSums"]
    assert 0 < predicted(fit.model, frame, "competing_risk")[:, 1].mean() < 0.03


def test_without_any_competing_event_the_risks_are_the_usual_ones():
    frame = cohort(300, competing=0)
    plain, both = (trained(study(competing=each, **BRIEF), frame).model for each in (False, True))
    assert predicted(both, NEW) == pytest.approx(1 - predicted(plain, NEW, "survival"), abs=1e-9)
    assert not predicted(plain, NEW, "competing_risk").any()


def test_between_landmarks_the_three_probabilities_add_up_and_no_patient_moves_another():
    frame = small.table(400)
    frame["died"] = np.where((frame["died"] == 1) & (frame["arm"] == "z"), 2, frame["died"])
    settings = small.study(data={"competing_values": [2]}, model={"kind": "cox"})
    model = trained(settings, frame).model
    rows = surlon.predict(model, frame, "latest", [1, 6, 12]).dropna(subset="risk")
    assert rows["landmark"].nunique() > 10
    assert rows[["risk", "competing_risk", "survival"]].sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-9)
    assert (rows.groupby("patient")[["risk", "competing_risk"]].diff().dropna() >= -1e-9).all(axis=None)
    alone = surlon.predict(model, frame[frame["id"] == rows["patient"].iloc[0]], "latest", 6)
    assert alone["risk"][0] == rows["risk"].iloc[1]


def test_recalibration_sets_the_level_of_both_causes():
    model = trained(study(**BRIEF), cohort(1000)).model
    frame = cohort(1500, seed=1, competing=0.25)
    recalibrated = surlon.evaluate(model, frame, recalibrate=True).recalibrated
    for column, true in zip(("risk", "competing_risk"), true_risks(frame, 10, 0.25), strict=True):
        assert abs(predicted(model, frame, column)[:, 1].mean() - true.mean()) > 0.08
        assert predicted(recalibrated, frame, column)[:, 1].mean() == pytest.approx(true.mean(), abs=0.025)
    with pytest.raises(UserError, match="allows for a competing event"):
        simulate(study(competing=False), data=cohort(competing=0), evaluate=model)


@pytest.mark.parametrize("min_cell", [1, 10, 40])
def test_with_delayed_entry_the_gradient_is_the_losss_and_merged_cells_hardly_move_it(min_cell):
    settings = study(late=True, prediction={"landmarks": [0, 2]})
    records = surlon.read_records(settings, cohort(900, late=True))
    site, scaling = Workspace(settings, records), small.scaling_of(settings, records)
    edges = shared_grid(site.ask, settings)
    counts = count(site.ask, edges, [EVERYONE])

    def at(weights, cell=min_cell):
        likelihood = PooledLikelihood.from_counts(site.ask, settings, edges, [EVERYONE], counts, min_cell=cell)
        return likelihood.loss_and_gradient(LinearScorer(scalings=(scaling,), weights=np.reshape(weights, (1, 1, 2))))

    weights = np.array([0.9, -0.4])
    slopes = [(at(weights + step)[0] - at(weights - step)[0]).item() / 2e-6 for step in 1e-6 * np.eye(2)]
    assert at(weights)[1].ravel() == pytest.approx(slopes, abs=1e-7)
    standard_error = counts[0, 0, :, 0].sum() ** -0.5
    assert at(weights)[1] == pytest.approx(at(weights, 1)[1], abs=standard_error / 10)


@pytest.mark.parametrize("seed", range(4))
def test_with_min_cell_1_every_distinct_time_is_on_the_grid(seed):
    random = np.random.default_rng(seed)
    times = random.lognormal(1, 2, [50, 700, 3000, MOST_DISTINCT_TIMES + 500][seed]).round(9)
    frame = pd.DataFrame({"time": np.r_[times, times[:20], times[0] + 1e-6], "a": 0, "b": 0, "status": "event"})
    settings = study(competing=False, data={"patient": None, "site": None}, **PLAIN)
    edges = shared_grid(Workspace(settings, surlon.read_records(settings, frame)).ask, settings)
    assert np.isin(frame["time"].round(9), edges).all() == (seed < 3)
    assert len(edges) < (len(times) + 1000 if seed < 3 else 1000)


def test_each_site_in_turn_is_tested_by_a_model_of_the_others():
    frame = cohort(900, competing=0, sites=True)
    settings = study(competing=False, evaluation={"leave_site_out": True}, privacy={"min_cell": 1})
    run = simulate(settings, data=frame)
    others = simulate(
        settings.with_settings(evaluation={"leave_site_out": False, "test_fraction": 0}),
        data=frame.query("site != 'east'"),
    )
    by_hand = surlon.evaluate(others.model, frame.query("site == 'east'")).metrics
    found = run.metrics.query("scope == 'east'")
    assert found["value"].to_numpy() == pytest.approx(by_hand["value"].to_numpy(), abs=1e-3, nan_ok=True)
    assert set(run.metrics["scope"]) == {"global", "north", "south", "east"}


def test_a_small_site_is_never_left_out_alone_or_by_difference():
    frame = cohort(900, competing=0)
    frame.loc[:7, "site"] = "tiny"
    run = simulate(study(competing=False, evaluation={"leave_site_out": True}), data=frame)
    assert len(set(run.metrics["scope"]) - {"global"}) == 2 and "tiny" not in set(run.metrics["scope"])
    assert any("were not tested" in note and "tiny" in note for note in run.summary.notes)
    with pytest.raises(UserError, match="two or more sites"):
        simulate(study(competing=False, evaluation={"leave_site_out": True}), data=frame.assign(site="one"))


@pytest.mark.parametrize("settings", [{"model": {"baseline": "site"}}, {"evaluation": {"leave_site_out": True}}])
def test_a_private_study_refuses_what_rests_on_one_site(settings):
    with pytest.raises(ValueError, match="a private study cannot"):
        study(privacy={"epsilon": 3, "expected_patients": 1000}, **settings)


def test_where_few_are_censored_the_score_loses_little_and_the_baseline_nothing():
    frame = cohort(400)
    frame = pd.concat([frame.query("status != 'censored'"), frame.query("status == 'censored'")[:3]])
    hidden, whole = (trained(study(privacy={"min_cell": cell}, **BRIEF), frame) for cell in (10, 3))
    assert [sum("are censored" in note for note in fit.notes) for fit in (hidden, whole)] == [1, 0]
    assert hidden.model.baseline.follow_up == whole.model.baseline.follow_up
    assert predicted(hidden.model, NEW) == pytest.approx(predicted(whole.model, NEW), abs=0.03)


def test_on_a_scale_of_age_a_private_baseline_does_not_spread_to_the_years_before_entry():
    random = np.random.default_rng(0)
    entry, patients = random.uniform(65, 85, 12_000), 12_000

    def hazard(age):
        return np.exp(0.16 * (age - 68)) / 40

    onset = 68 + np.log(40 * (hazard(entry) + random.exponential(size=patients))) / 0.16
    end = entry + random.uniform(2, 15, patients)
    frame = pd.DataFrame(random.normal(size=(patients, 2)), columns=["a", "b"]).assign(
        id=range(patients),
        site="one",
        entry=entry,
        time=np.minimum(onset, end),
        status=np.where(onset < end, "event", "censored"),
    )
    privacy = {"epsilon": 3, "expected_patients": patients, "bounds": {"a": [-4, 4], "b": [-4, 4]}}
    settings = study(competing=False, late=True, privacy=privacy, prediction={"landmarks": [40], "horizons": [40, 50]})
    fit = trained(settings.with_settings(**BRIEF), frame)
    assert predicted(fit.model, NEW).mean(0) == pytest.approx(-np.expm1(-hazard(np.array([80, 90]))), abs=0.025)
    assert any("who have entered in the first" in note for note in fit.notes)


def test_with_folds_a_few_censored_or_competing_patients_cost_only_the_models_that_are_tested():
    frame = cohort(700, competing=0.005)
    frame = pd.concat([frame.query("status != 'censored'"), frame.query("status == 'censored'")[:4]])
    folded, plain = (simulate(study(evaluation=each), data=frame) for each in ({"folds": 4}, {"test_fraction": 0}))
    assert sum("the models that were tested" in note for note in folded.summary.notes) == 2
    assert predicted(folded.model, NEW) == pytest.approx(predicted(plain.model, NEW))
    assert folded.model.competing.predictor.linear.any()


@pytest.mark.parametrize("min_cell", [1, 10])
def test_a_coarse_time_step_puts_nobody_at_risk_before_their_entry(min_cell):
    frame, settings = cohort(900, late=True), study(late=True, privacy={"min_cell": min_cell}, **BRIEF)
    fine, coarse = (trained(settings.with_settings(prediction={"time_step": step}), frame).model for step in (None, 3))
    assert predicted(coarse, NEW) == pytest.approx(predicted(fine, NEW), abs=1e-3)
