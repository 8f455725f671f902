"""Ranks, gaps, extremes and counts: against pandas and scipy, and what `min_cell` leaves out of them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal, norm, rankdata

import surlon
from surlon.estimation.fit import fit_model
from surlon.estimation.marginal_likelihood import Evidence, Grouping
from surlon.estimation.scaling import fit_scaling
from surlon.explanation.case import Case
from surlon.explanation.contributions import contributions
from surlon.features.batches import make_batch
from surlon.features.design import Design
from surlon.features.summaries import ranks, raw_summaries, summary_spans, summary_values
from surlon.features.workspace import Workspace
from surlon.models.insight import insight
from surlon_sim import simulate
from surlon_sim.estimator.concordance import concordance_index
from training import small

LINEAR = {"kind": "cox", "summaries": True}


def one_visit(columns, risk=0, seed=0, **settings):
    frame = pd.DataFrame(columns)
    data = {"time": "end", "event": "died", "time_unit": "days", "numeric": list(frame)}
    end = np.random.default_rng(seed).exponential(100, len(frame)) / np.exp(risk)
    tables = {"data": data, "prediction": {"landmarks": [0], "horizons": [50]}, "evaluation": {"test_fraction": 0}}
    study = surlon.load_study(tables).with_settings(**settings)
    return study, surlon.read_records(study, frame.assign(end=end.clip(max=200), died=end < 200))


def used(study, records):
    gain = small.scaling_of(study, records).summaries.gain
    spans = summary_spans(study).items()
    return {f"{study.data.inputs[at]} {name}" for name, span in spans for at in np.flatnonzero(gain[span])}


def histories(values, patients=200):
    """Three visits each. `values` takes each visit's patient and month, and gives some columns."""
    patient, month = np.arange(patients).repeat(3), np.tile([0, 1, 2], patients)
    a, b = np.random.default_rng(0).normal(size=(2, len(month)))
    frame = pd.DataFrame({"id": patient, "month": month, "end": 9 + patient % 40, "died": 1, "a": a, "b": b})
    study = small.study()
    return study, surlon.read_records(study, frame.assign(arm="x", **values(patient, month, a)))


@pytest.mark.parametrize("patients", [150, 3000])
def test_ranks_are_normal_scores_whatever_the_columns_shape(patients):
    normal = np.random.default_rng(0).normal(size=patients)
    columns = {
        "normal": 1e6 + normal,
        "skewed": np.exp(1.5 * normal),
        "ceiling": np.minimum(np.rint(28 + 3 * normal), 30),
        "zeros": np.maximum(normal, 0) ** 2,
        "grades": np.digitize(normal, [-1, -0.3, 0.4, 1]),
    }
    study, records = one_visit(columns)
    scaling = small.scaling_of(study, records)
    found, expected = (
        ranks(study, scaling, records.numeric),
        norm.ppf((rankdata(records.numeric, axis=0) - 0.5) / patients),
    )
    # Ranks jump just beside a common value, where a line between two knots cannot follow them.
    assert np.nanquantile(np.where(np.abs(expected) < 1.2, np.abs(found - expected), np.nan), 0.9, axis=0).max() < 0.25
    for values, knots, scores in zip(records.numeric.T, scaling.summaries.knots, scaling.summaries.scores, strict=True):
        knots = np.unique(knots)
        assert min((values <= knots[0]).sum(), (values >= knots[-1]).sum()) >= 10
        assert ((values[:, None] >= knots[:-1]) & (values[:, None] <= knots[1:])).sum(0).min() >= 10
        assert not np.isin((values == knots[:, None]).sum(1), [1]).any()
        assert not (knots * 2**16 % 1).any() and not (scores * 4 % 1).any()


def test_each_summary_is_that_of_the_visits_so_far():
    study = small.study(privacy={"min_cell": 1})
    records = surlon.read_records(study, small.table())
    scaling, visits = small.scaling_of(study, records), np.arange(len(records.owner))
    found = raw_summaries(study, scaling, records, visits)
    by_patient = pd.DataFrame(ranks(study, scaling, records.numeric)).groupby(records.owner)
    so_far, latest = by_patient.expanding(), by_patient.ffill()
    expected = {"rank": latest, "bend": latest**2, "missing": latest.isna() * 1, "mean": so_far.mean()}
    expected |= {"lowest": so_far.min(), "highest": so_far.max(), "count": np.log(so_far.count().replace(0, np.nan))}
    expected["mean bend"] = so_far.mean() ** 2
    assert latest.isna().any(axis=None) and set(expected) == set(summary_spans(study))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name][:, :2], values, atol=1e-12)

    at_landmarks = summary_values(study, scaling, records, Workspace(study, records).rows.latest_visit)
    kept = at_landmarks[:, scaling.summaries.gain > 0]
    np.testing.assert_allclose([np.nanmean(kept, 0), np.nanstd(kept, 0) - 1], 0, atol=1e-9)


def test_a_network_alone_gets_ranks_and_summaries():
    study = small.study(model={"linear_path": False})
    records = surlon.read_records(study, small.table())
    scaling, visible = small.scaling_of(study, records), np.diff(records.offsets)[:, None]
    batch = make_batch(study, scaling, records, np.full(visible.shape, 12.0), visible)
    first, rank = records.offsets[:-1], np.nan_to_num(ranks(study, scaling, records.numeric))
    assert batch.summaries.shape[2] == surlon.summary_width(study) == 2 * 8 + 2
    np.testing.assert_allclose(batch.table[:, 0, :2], rank[first], atol=1e-6)
    assert np.corrcoef(batch.summaries[:, 0, summary_spans(study)["rank"].start], rank[first, 0])[0, 1] > 0.9999


@pytest.mark.parametrize("model", [{"preset": "paper"}, {"kind": "cox"}, {"kind": "cnn-lstm"}, {"summaries": False}])
def test_some_models_have_none(model):
    assert surlon.summary_width(small.study()) and not surlon.summary_width(small.study(model=model))


def test_a_private_study_has_none_and_refuses_them():
    private = small.study(privacy={"epsilon": 3, "expected_patients": 500})
    assert not private.summarises
    with pytest.raises(ValueError, match="ranks come from exact counts"):
        private.with_settings(model={"summaries": True})


def test_what_cannot_vary_gets_no_column():
    study, records = one_visit({"a": np.random.default_rng(0).normal(size=200), "flag": np.arange(200) % 2})
    names = Design(study, small.scaling_of(study, records)).of_columns("name")
    assert set(names[6:]) == {"a rank", "a bend"} and list(summary_spans(study)) == ["missing", "rank", "bend"]
    steady = used(*histories(lambda patient, month, a: {"a": patient}))
    assert steady == {"a rank", "a bend", "b rank", "b bend", "b mean", "b mean bend", "b lowest", "b highest"}


RARE = {
    "a missing": lambda few, month, a: {"a": np.where(few, np.nan, a)},
    "a count": lambda few, month, a: {"a": np.where(few & (month == 1), np.nan, a)},
    "a lowest": lambda few, month, a: {"a": a / 100 + np.where(few, month % 2 * 9 + month, -month)},
    "a mean": lambda few, month, a: {"a": np.where(few | (month != 1), a, np.nan), "b": 0},
}


@pytest.mark.parametrize("name", RARE)
def test_a_summary_that_sets_a_few_patients_apart_is_left_out(name):
    for patients, kept in ((9, False), (40, True)):
        found = used(*histories(lambda patient, month, a, n=patients: RARE[name](patient < n, month, a)))
        assert (name in found) == kept


@pytest.mark.parametrize(("summary", "months"), [("missing", [0, 1, 2]), ("count", [1])])
def test_two_inputs_that_are_measured_together_in_all_but_a_few_share_a_summary(summary, months):
    for apart, kept in ((0, False), (9, False), (10, True)):

        def gaps(patient, month, a, apart=apart):
            lacks = np.isin(month, months)
            return {
                "a": np.where(lacks & (patient < 50), np.nan, a),
                "b": np.where(lacks & (patient < 50 + apart), np.nan, a**2),
            }

        found = used(*histories(gaps))
        assert f"a {summary}" in found and (f"b {summary}" in found) == kept


def test_the_score_bends_where_the_risk_does_and_costs_little_where_it_does_not():
    def gain_over_cox(risk):
        x = np.random.default_rng(1).normal(size=(3, 4500))
        columns = {"a": x[0], "b": x[1], "c": np.where(x[2] > 0.5, np.nan, x[2])}
        study, records = one_visit(columns, risk(*x))
        training, fresh = records.take(np.arange(500)), records.take(np.arange(500, 4500))
        models = (
            fit_model(small.job_of(study.with_settings(model=own), training)).model for own in (LINEAR, {"kind": "cox"})
        )
        return np.subtract(
            *(concordance_index(fresh.event, fresh.time, each.forecast(fresh, 0).score) for each in models)
        )

    assert gain_over_cox(lambda a, b, c: np.abs(a) + b / 3) > 0.05
    assert gain_over_cox(lambda a, b, c: 1.2 * (c > 0.5) + b / 3) > 0.05
    assert gain_over_cox(lambda a, b, c: a - b / 2) > -0.004


def test_the_fitted_scales_are_the_most_likely_under_their_prior(monkeypatch):
    monkeypatch.setattr("surlon.estimation.marginal_likelihood._SWEEPS", 200)
    random, groups = np.random.default_rng(0), np.arange(9) // 3
    rows = random.normal(size=(200, 9)) + random.normal(size=(200, 1)) / 2
    information = rows.T @ rows
    score = random.multivariate_normal(information @ (0.6 * (groups == 0)), 2 * information)
    start = 0.2
    found = Evidence(score, information, 2).fitted_scales(np.ones(9), np.array([start**-2]), [Grouping(groups, 1.5)])

    def log_posterior(scales):
        factors, covariance = scales[::3] / start, 2 * (information + information * scales**2 @ information)
        return multivariate_normal.logpdf(score, cov=covariance) - 1.5 * (factors + 1 / factors).sum()

    assert found[0] > 2 * found[3:].max()
    nearby = (found * factor ** (groups == group) for group in range(3) for factor in (0.99, 1.01))
    assert log_posterior(found) > max(map(log_posterior, nearby))


@pytest.fixture(scope="module")
def promise():
    frame = small.table(500)
    frame.loc[frame.id > "p0400", "b"] = np.nan
    study = small.study(model={"kind": "promise", "calibration": "none"}, training={"max_steps": 1})
    records = surlon.read_records(study, frame)
    model = simulate(study, data=records).model
    patients = np.flatnonzero(records.at_risk(8))
    return model, records.take(patients, records.visits_by(8)[patients])


def test_contributions_add_up_and_a_gap_has_one(promise):
    model, history = promise
    model = model.replace(predictor=model.predictor.linear_alone())
    for patient in (np.diff(history.offsets)[:50].argmax(), len(history) - 1):
        case = Case.of(model, history, patient, 8)
        found = contributions(case).set_index("input")
        typical = np.where(np.isnan(case.history.numeric), np.nan, model.predictor.scaling.table_mean[:2])
        if patient == len(history) - 1:
            assert found.loc["b", "value"] == "missing" and found.loc["b", "contribution"]
            typical[-1, 1] = model.predictor.scaling.table_mean[1]
        rest = case.scores(replace(case.history, numeric=typical))[0]
        assert set(found.index) == {"a", "b", "arm"}
        assert found.loc[["a", "b"], "contribution"].sum() == pytest.approx(case.score - rest)


def test_attributions_add_up_with_summaries(promise):
    model, history = promise
    scaling, at = model.predictor.scaling, np.full(len(history), 8.0)
    flat = scaling.summaries.replace(scores=0 * scaling.summaries.scores, gain=0 * scaling.summaries.gain)
    average = model.predictor.replace(scaling=scaling.replace(table_gain=0 * scaling.table_gain, summaries=flat))
    own, neutral = (each.outputs(model.study, history, at)[:, 0] for each in (model.predictor, average))
    found = insight(model, history, 8.0, np.array([6.0])).attributions
    assert scaling.summaries.scored.sum() > 8
    np.testing.assert_allclose(found.sum((1, 2)), own - neutral, atol=0.01)


def test_the_linear_score_takes_as_many_summaries_as_leave_the_table_narrow():
    for patients, blocks in ((100, []), (200, ["table rank"]), (300, ["table bend", "table rank"])):
        study, records = one_visit(
            {f"x{at}": own for at, own in enumerate(np.random.default_rng(0).normal(size=(10, patients)))}
        )
        scaling = small.scaling_of(study, records)
        assert sorted(set(Design(study, scaling).of_columns("block")[30:])) == blocks
        assert np.count_nonzero(scaling.summaries.gain) == 20


def test_a_categorys_first_level_can_stand_out_like_any_other():
    level = np.arange(1200) % 30
    end = np.random.default_rng(0).exponential(100, 1200) / np.exp(1.5 * (level == 0))
    frame, found = pd.DataFrame({"ward": level, "end": end, "died": 1}), []
    for levels in (range(30), range(29, -1, -1)):
        data = {"time": "end", "event": "died", "time_unit": "days", "categorical": {"ward": list(map(str, levels))}}
        study = surlon.load_study({"data": data, "model": LINEAR, "prediction": {"landmarks": [0], "horizons": [50]}})
        records = surlon.read_records(study, frame)
        score = fit_model(small.job_of(study, records)).model.forecast(records, 0).score
        found.append(score[records.categorical[:, 0] == levels.index(0)].mean() - np.median(score))
    assert found[0] > 0.9 * found[1] > 0.5


@pytest.mark.parametrize("inputs", [{}, {"numeric": []}, {"categorical": {}}], ids=["both", "categories", "numbers"])
def test_summaries_do_not_depend_on_the_sites_even_if_one_is_empty(inputs):
    study = small.study(data=inputs)
    records = surlon.read_records(study, small.table(300))
    late = ~(records.at_risk(4) | records.at_risk(8))
    shares = np.flatnonzero(late), *np.array_split(np.flatnonzero(~late), 3)
    sites = [Workspace(study, records.take(share)) for share in shares]
    found = fit_scaling(lambda question: sum(site.ask(question) for site in sites), study, small.EVERYONE).scaling
    assert late.any() and found.summaries.gain.any()
    np.testing.assert_equal(dict(found.summaries), dict(small.scaling_of(study, records).summaries))
