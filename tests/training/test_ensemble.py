from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, NelsonAalenFitter
from lifelines.utils import concordance_index
from sklearn.linear_model import PoissonRegressor

import surlon
from surlon.core.errors import NonFiniteError
from surlon.data.cohort.roles import INNER_FOLDS
from surlon.estimation import stacking
from surlon.estimation.checkpoint import Checkpoint, Entry
from surlon.estimation.estimator import NETWORK_SHARE
from surlon.estimation.fit import fit_model
from surlon.features.design import Design
from surlon.features.workspace import Workspace
from surlon.models.objectives.full_likelihood import FittedLikelihood
from surlon.questions.out_of_fold import StackingLoss
from surlon.questions.separable_loss import SeparableLoss
from surlon.survival.baseline import Baseline
from surlon_sim import simulate
from training import small


def one_row_each(patients, seed=0, **settings):
    """The risk has a linear part, and an interaction that no additive score can say."""
    random = np.random.default_rng(seed)
    a, b, c = random.normal(size=(3, patients))
    end = random.exponential(20, patients) / np.exp(a * b + c)
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "end": end.clip(0.01, 40).round(2), "died": 1 * (end < 40)})
    data = {"time": "end", "event": "died", "time_unit": "months", "numeric": ["a", "b", "c"]}
    tables = {"data": data, "prediction": {"landmarks": [0], "horizons": [12]}, "evaluation": {"test_fraction": 0}}
    study = surlon.load_study(tables).with_settings(**settings)
    return study, surlon.read_records(study, frame)


def scores(study, predictor, records):
    return predictor.outputs(study, records, np.full(len(records), study.prediction.starts[0]))[:, 0].numpy()


def fold_of(records, study, fold):
    return small.EVERYONE.replace(inner=fold, validation=True).mask(records, study)


def refit(records, *columns, **options):
    frame = pd.DataFrame(np.column_stack(columns)).rename(columns=str).assign(time=records.time, event=records.event)
    return CoxPHFitter(**options).fit(frame, "time", "event").params_.to_numpy()


@pytest.fixture(scope="module")
def trained():
    (study, records), asked = one_row_each(800), []
    return study, records, fit_model(small.job_of(study, records, asked)), asked


def test_the_stack_is_calibrated_and_better_than_its_linear_score(trained):
    study, _, fit, _ = trained
    fresh, predictor = one_row_each(3000, seed=1)[1], fit.model.predictor
    whole, linear = (scores(study, each, fresh) for each in (predictor, predictor.linear_alone()))
    with_network, without = (concordance_index(fresh.time, -each, fresh.event) for each in (whole, linear))
    assert with_network > without + 0.03
    assert refit(fresh, whole) == pytest.approx(1, abs=0.12)
    share = np.cov(whole - linear, whole)[0, 1] / whole.var()
    assert float(fit.chosen[NETWORK_SHARE].rstrip("%")) / 100 == pytest.approx(share, abs=0.03)


def test_an_ensemble_is_the_mean_of_its_members_and_is_stored_whole(trained, tmp_path):
    study, records, fit, _ = trained
    predictor = fit.model.predictor
    members = [
        scores(study, predictor.replace(network=own), records) for own in np.split(predictor.network, INNER_FOLDS)
    ]
    assert np.ptp(members, axis=0).mean() > 0.05
    np.testing.assert_allclose(np.mean(members, axis=0), scores(study, predictor, records), atol=1e-9)
    surlon.Model.of(fit.model).save(tmp_path)
    stored = surlon.load_model(tmp_path).predictor
    np.testing.assert_array_equal(scores(study, stored, records), scores(study, predictor, records))


def test_a_member_never_trains_on_its_own_fold(trained):
    study, records, _, asked = trained
    question = [each for each in asked if isinstance(each, SeparableLoss)][-1]
    altered = replace(records, numeric=records.numeric + fold_of(records, study, 2)[:, None])
    before, after = (question.split(Workspace(study, each).ask(question))[2] for each in (records, altered))
    assert [np.allclose(*pair, atol=1e-7) for pair in zip(before, after, strict=True)] == [0, 0, 1, 0, 0]


def test_the_linear_score_without_a_fold_is_a_poisson_regression_of_the_others():
    settings = {"model": {"summaries": False}, "training": {"max_steps": 5, "penalizer": 0}}
    (study, records), asked = one_row_each(600, **settings), []
    fit_model(small.job_of(study, records, asked))
    ((linear, baseline),) = ((each.linear, each.baseline) for each in asked if isinstance(each, StackingLoss))
    for fold, weights in enumerate(linear.weights[:, 0]):
        others = records.take(np.flatnonzero(~fold_of(records, study, fold)))
        features = Design(study, linear.scalings[0]).matrix(others, np.arange(len(others)))[:, :3]
        interval, event = others.outcome.on_grid(baseline.edges)
        exposure = baseline.cumulative_hazard[0, interval]
        poisson = PoissonRegressor(alpha=0, tol=1e-8).fit(features, event / exposure, exposure)
        np.testing.assert_allclose(weights[:3], poisson.coef_, atol=0.01)


def test_without_their_priors_the_weights_are_a_cox_fit_of_the_two_scores(monkeypatch):
    for name in ("_TOTAL_SPREAD", "_LEAD_SPREAD"):
        monkeypatch.setattr(stacking, name, np.inf)
    (study, records), asked = one_row_each(2500, model={"members": 1}), []
    predictor = fit_model(small.job_of(study, records, asked)).model.predictor
    (question,) = (each for each in asked if isinstance(each, StackingLoss))
    fold, zero = records.take(np.flatnonzero(fold_of(records, study, 0))), 0 * predictor.linear
    parts = (
        predictor.linear_alone().replace(linear=question.linear.weights[0, 0]),
        predictor.replace(linear=zero, network_weight=1),
    )
    on_linear, on_network = refit(fold, *(scores(study, each, fold) for each in parts))
    found = stacking.stack(Workspace(study, records).ask(question), 1, has_linear=True)
    assert (found.linear, found.network) == pytest.approx((on_linear, on_network), abs=0.1)


@pytest.mark.parametrize("members", [1, 2, 3, 5])
def test_the_members_spread_equals_a_loop_over_patients(members):
    random = np.random.default_rng(members)
    values = random.normal(size=(members, 30, 1, members)) + random.normal(1, 1, (members, 30, 2, members))
    rows = np.concatenate([np.ones((members, 30, 1)), values.reshape(members, 30, -1)], axis=2)
    of_means, spread = stacking._covariances(rows.mT @ rows)
    centred = values - values.mean(1, keepdims=True)
    np.testing.assert_allclose(of_means, np.cov(centred.mean(3).reshape(-1, 2).T, bias=True))
    among_others = [
        np.cov(np.delete(patient, fold, axis=1)) if members > 2 else np.zeros((2, 2))
        for fold in range(members)
        for patient in centred[fold]
    ]
    np.testing.assert_allclose(spread, np.mean(among_others, axis=0) * (members - 1) / members, atol=1e-12)


def test_the_sequence_encoder_learns_what_no_summary_of_a_history_holds(tmp_path):
    """The risk follows how two measures move together from visit to visit."""

    def cohort(seed, patients=500, visits=8):
        random = np.random.default_rng(seed)
        together, (a, noise) = random.uniform(-0.95, 0.95, (patients, 1)), random.normal(size=(2, patients, visits))
        end = 8.01 + random.exponential(25, (patients, 1)) / np.exp(2 * together)
        columns = {"id": np.arange(patients)[:, None], "month": np.arange(visits), "end": end, "died": 1, "a": a}
        columns["b"] = together * a + np.sqrt(1 - together**2) * noise
        return pd.DataFrame({name: np.broadcast_to(own, a.shape).ravel() for name, own in columns.items()})

    study = small.study(data={"categorical": {}}, prediction={"landmarks": [8]}, simulation={"sites": 1})
    study = study.with_settings(model={"members": 2}, evaluation={"test_fraction": 0})
    run, fresh = simulate(study, tmp_path, data=cohort(0)), surlon.read_records(study, cohort(1))
    assert concordance_index(fresh.time, -scores(study, run.model.predictor, fresh)) > 0.66
    assert f"The network gives {run.summary.chosen[NETWORK_SHARE]} of" in (tmp_path / "report.html").read_text()


def test_training_that_diverges_late_keeps_the_best_network_so_far(trained):
    study, records, *_ = trained
    job = small.job_of(study, records, asked := [])

    def ask(question):
        if isinstance(question, SeparableLoss) and sum(isinstance(each, SeparableLoss) for each in asked) == 43:
            raise NonFiniteError("a site's loss")
        return job.ask(question)

    stopped = fit_model(replace(job, ask=ask))
    shorter = fit_model(small.job_of(study.with_settings(training={"max_steps": 40}), records))
    assert "not finite at step 44" in stopped.stopped and stopped.model.predictor.network_weight > 0
    assert stopped.model.predictor.digest() == shorter.model.predictor.digest()


@pytest.mark.parametrize("kind", ["surlonformer", "promise"])
def test_a_fit_resumes_after_every_step(kind):
    class Stopping(Checkpoint):
        def _store(self, key, entry):
            super()._store(key, Entry(type(entry.state).unpack(*entry.state.pack())))
            raise InterruptedError

    study, records = one_row_each(300, model={"kind": kind, "members": 3}, training={"max_steps": 6})
    whole, checkpoint, resumed = fit_model(small.job_of(study, records)).model, Stopping(), None
    while resumed is None:
        with suppress(InterruptedError):
            resumed = fit_model(replace(small.job_of(study, records), checkpoint=checkpoint)).model
    assert whole.predictor.network_weight and resumed.digest() == whole.digest()


def test_a_patience_shorter_than_the_time_between_checks_still_trains():
    study, records = one_row_each(400, model={"members": 2}, training={"patience": 1, "max_steps": 20})
    assert fit_model(small.job_of(study, records)).model.predictor.network_weight > 0


def test_a_site_weighs_the_network_on_whole_inner_folds_only(trained):
    study, _, _, asked = trained
    (question,) = (each for each in asked if isinstance(each, StackingLoss))
    question.check(study)
    first, *others = question.members.selections
    for wrong in (first.replace(batch=7, batches=1024), first.replace(validation=False), others[0]):
        with pytest.raises(ValueError, match="each inner fold once"):
            question.replace(members=question.members.replace(selections=(wrong, *others))).check(study)


def test_shifts_that_are_carried_to_another_baseline_keep_each_period_s_hazard():
    random, study = np.random.default_rng(0), one_row_each(50)[0]
    rises = random.exponential(0.002, (2, 2, 1000)) * [[np.ones(1000)], [np.linspace(0.2, 3, 1000)]]
    own, other = (
        Baseline(edges=np.arange(1000.0), cumulative_hazard=h, follow_up=np.zeros(2)) for h in rises.cumsum(2)
    )

    def periods(baseline):
        risk = -np.expm1(-baseline.cumulative_hazard)
        return np.ceil(4 * risk / risk[:, -1:]).astype(int) - 1

    shifts = random.normal(size=(3, 4))
    carried = FittedLikelihood(study, own).shifts_on(other, shifts)
    for before, after in zip(shifts, carried, strict=True):
        held = rises[0] * np.exp(before[periods(own)]), rises[1] * np.exp(after[periods(other)])
        np.testing.assert_allclose(*(np.bincount(periods(other).ravel(), h.ravel()) for h in held), rtol=0.03)
    np.testing.assert_allclose(FittedLikelihood(study, own).shifts_on(own, shifts), shifts, atol=1e-9)


def test_networks_that_train_alongside_start_from_nelson_aalen_and_end_alike(trained, monkeypatch):
    (study, records, waited, _), asked = trained, []
    monkeypatch.setattr("surlon.estimation.exact.trains_alongside", lambda study: True)
    alongside = fit_model(small.job_of(study, records, asked))
    ours, theirs = (scores(study, fit.model.predictor, records) for fit in (alongside, waited))
    assert np.corrcoef(ours, theirs)[0, 1] > 0.99 and ours.std() == pytest.approx(theirs.std(), rel=0.05)
    baseline = next(each.baseline for each in asked if isinstance(each, SeparableLoss))
    interval, event = records.outcome.on_grid(baseline.edges)
    expected = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(baseline.edges[interval], event)
    np.testing.assert_allclose(baseline.cumulative_hazard[0], expected.cumulative_hazard_at_times(baseline.edges))


def test_beside_networks_that_never_improve_the_linear_score_is_still_weighed(monkeypatch):
    monkeypatch.setattr("surlon.estimation.exact.trains_alongside", lambda study: True)
    monkeypatch.setattr("surlon.estimation.descent.Descent.best_step", 0)
    (study, records), asked = one_row_each(400, training={"max_steps": 1}), []
    fit = fit_model(small.job_of(study, records, asked))
    assert sum(isinstance(each, StackingLoss) for each in asked) == 1
    assert fit.model.predictor.linear.any() and not fit.model.predictor.network_weight
