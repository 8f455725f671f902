"""Restricted cubic splines in the linear score."""

import numpy as np
import pytest

import surlon
from in_r import in_r
from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation.scaling import fit_scaling
from surlon.features.design import Design
from surlon.features.splines import QUANTILES, spline_terms
from surlon.features.workspace import Workspace
from surlon.questions.summaries import MOST_CUTS, RankCounts
from surlon_sim import simulate
from training import clinic, small

RANDOM = np.random.default_rng(0)
SHAPES = {
    "normal": 1985 + 5 * RANDOM.normal(size=2000),
    "skewed": RANDOM.lognormal(3, 1.4, 2000),
    "mostly zero": RANDOM.negative_binomial(0.4, 0.12, 2000),
    "ceiling": 30 - RANDOM.negative_binomial(0.8, 0.25, 2000),
}


def bent(patients=900, seed=0, bend=0.5):
    """The hazard is lowest in the middle of `a`."""
    random = np.random.default_rng(seed)
    frame = clinic.cohort(patients, seed, competing=0)
    truth = bend * frame["a"] ** 2 - frame["b"] / 2
    time = random.exponential(20 / np.exp(truth))
    return frame.assign(time=time.clip(max=15), status=np.where(time < 15, "event", "censored")), truth


def scaled(values, events=1000, **settings):
    study = clinic.study(competing=False, model={"splines": ["a"]}).with_settings(**settings)
    records = surlon.read_records(study, clinic.cohort(len(values), competing=0).assign(a=values))
    return study, records, fit_scaling(Workspace(study, records).ask, study, EVERYONE, events=events)


def test_terms_are_harrells_formula_and_go_on_straight():
    knots, values = np.array([1.0, 2.5, 4, 9]), np.linspace(-3, 20, 47)
    cubes = (values[:, None] - knots).clip(0) ** 3
    expected = [cubes[:, j] - (cubes[:, 2] * (9 - knots[j]) - cubes[:, 3] * (4 - knots[j])) / 5 for j in (0, 1)]
    np.testing.assert_allclose(spline_terms(values, knots), np.transpose(expected) / 64, atol=1e-12)
    far = spline_terms(np.array([1e9, 2e9, 3e9]), knots)
    np.testing.assert_allclose(far[2] - far[1], far[1] - far[0], rtol=1e-12)


def test_the_unpenalised_fit_is_that_of_rs_natural_splines():
    frame = bent(500)[0].assign(b=SHAPES["skewed"][:500])
    model = simulate(clinic.study(competing=False, model={"splines": ["a", "b"]}, **clinic.PLAIN), data=frame).model

    def term(name):
        first, *inner, last = model.predictor.scaling.splines[name].knots
        return f"ns({name}, knots = c({', '.join(map(str, inner))}), Boundary.knots = c({first}, {last}))"

    formula = f"Surv(time, status == 'event') ~ {term('a')} + {term('b')}"
    expected = in_r(f"unname(predict(coxph({formula}, d, ties = 'breslow')))", ("survival", "splines"), d=frame)
    found = model.predict(frame, horizons=3).astype({"patient": int}).sort_values("patient")["risk_score"]
    assert np.ptp(found - expected) < 1e-4 < np.std(expected)


@pytest.mark.parametrize(("events", "count"), [(60, 3), (200, 4), (800, 5)])
@pytest.mark.parametrize("shape", ["normal", "skewed"])
def test_knots_lie_near_harrells_quantiles(shape, events, count):
    knots = scaled(SHAPES[shape], events)[2].scaling.splines["a"].knots
    np.testing.assert_allclose((SHAPES[shape] < knots[:, None]).mean(axis=1), QUANTILES[count], atol=0.03)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_features_are_nearly_uncorrelated_so_a_ridge_treats_them_alike(shape):
    study, records, fitted = scaled(SHAPES[shape])
    design, knots = Design(study, fitted.scaling), fitted.scaling.splines["a"].knots
    features = design.matrix(records, np.arange(2000))[:, design.of_columns("input") == 0]
    raw = np.column_stack([SHAPES[shape], spline_terms(SHAPES[shape], knots)])
    assert len(knots) >= 4 and np.bincount(np.searchsorted(knots, SHAPES[shape])).min() >= 10
    assert np.linalg.cond(np.corrcoef(features.T)) < 10 and np.linalg.cond(np.corrcoef(raw.T)) > 1000


@pytest.mark.parametrize(("values", "knots"), [(3, 0), (4, 3), (5, 4)])
def test_few_values_get_few_knots_or_a_line(values, knots):
    fitted = scaled(np.arange(400) % values)[2]
    assert sum(len(spline.knots) for spline in fitted.scaling.splines.values()) == knots
    assert any("'a' enters as a straight line" in note for note in fitted.notes) == (not knots)


@pytest.mark.parametrize("privacy", [{}, {"epsilon": 8, "expected_patients": 3000}], ids=["exact", "private"])
def test_a_bend_is_found(privacy):
    frame, truth = bent(3000 if privacy else 900)
    settings = {"competing": False, "privacy": privacy, "simulation": {"sites": 1}}
    models = (
        simulate(clinic.study(model={"splines": names}, **settings), data=frame).model for names in (["a", "b"], [])
    )
    scores = (model.predict(frame, horizons=3).astype({"patient": int}).sort_values("patient") for model in models)
    curved, straight = (np.std(rows["risk_score"].to_numpy() - truth) for rows in scores)
    assert curved < 0.6 * straight


def test_a_network_s_linear_score_has_a_true_spline_in_place_of_the_rank():
    study = small.study(model={"splines": ["a"]})
    records = surlon.read_records(study, small.table(400))
    design = Design(study, small.scaling_of(study, records))
    names, features = design.of_columns("name").tolist(), design.matrix(records, np.arange(len(records.owner)))
    assert "a'" in names and "b rank" in names and "a rank" not in names
    assert np.corrcoef(features[:, names.index("a level")], records.numeric[:, 0])[0, 1] > 1 - 1e-12


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"splines": ["arm"]}, "a category has no spline"),
        ({"splines": ["c"]}, "numeric does not list"),
        ({"splines": ["a", "a"]}, "twice"),
        ({"splines": ["a"], "linear_path": False}, "this model has none"),
    ],
)
def test_wrong_splines_are_refused(model, message):
    with pytest.raises((UserError, ValueError), match=message):
        small.study(model=model)


def test_a_site_counts_only_the_columns_with_a_spline():
    study, cuts = clinic.study(model={"splines": ["a"]}), np.zeros((2, MOST_CUTS))
    RankCounts(selection=EVERYONE, cuts=cuts, wanted=np.indices(cuts.shape)[0] == 0).check(study)
    with pytest.raises(ValueError, match="neither ranks nor a spline"):
        RankCounts(selection=EVERYONE, cuts=cuts, wanted=cuts == 0).check(study)
