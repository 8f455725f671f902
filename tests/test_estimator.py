"""`FederatedSurvival` against scikit-survival, and inside scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder
from sksurv import metrics
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import surlon
from surlon_sim import FederatedSurvival, simulation
from surlon_sim.estimator.concordance import concordance_index

ROWS = 240
EXACT = {"penalizer": 0, "min_cell": 1, "time_step": 0.5}


def cohort():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(70, 8, ROWS),
            "stage": rng.choice(["I", "II", "III"], ROWS),
            "smokes": rng.random(ROWS) < 0.4,
        },
        index=rng.permutation(ROWS) // 2,
    )
    risk = ((frame.age - 70) / 10 + 0.8 * (frame.stage == "III") + 0.5 * frame.smokes).to_numpy()
    onset, end = np.ceil(rng.exponential(200 * np.exp(-risk))), rng.integers(30, 500, ROWS)
    return frame, Surv.from_arrays(onset <= end, np.minimum(onset, end)), rng.choice(["NA", "global", "x"], ROWS)


X, Y, SITES = cohort()
DUMMIES = pd.get_dummies(X, drop_first=True).astype(float)


def exact(**changes):
    return FederatedSurvival(**(EXACT | changes))


def assert_same_scores(ours, theirs):
    np.testing.assert_allclose(ours - ours.mean(), theirs - theirs.mean(), atol=1e-5)


@pytest.fixture(scope="module")
def fitted():
    return exact().fit(X, Y, groups=SITES)


@pytest.fixture(scope="module")
def reference():
    return CoxPHSurvivalAnalysis().fit(DUMMIES, Y)


@pytest.fixture
def site_sizes(monkeypatch):
    """For each fit, the number of patients at each site."""
    seen, partition = [], simulation.partition

    def recorded(*arguments):
        sites = partition(*arguments)
        seen.append(sorted(map(len, sites.values())))
        return sites

    monkeypatch.setattr(simulation, "partition", recorded)
    return seen


def test_scores_are_those_of_the_pooled_cox_model(fitted, reference):
    assert_same_scores(fitted.predict(X), reference.predict(DUMMIES))
    assert fitted.score(X, Y) == pytest.approx(reference.score(DUMMIES, Y), abs=1e-12)
    assert (fitted.n_features_in_, fitted.feature_names_in_.tolist()) == (3, ["age", "stage", "smokes"])


@pytest.mark.parametrize("method", ["predict_survival_function", "predict_cumulative_hazard_function"])
def test_curves_are_those_of_the_pooled_cox_model(fitted, reference, method):
    ours, theirs = getattr(fitted, method), getattr(reference, method)
    np.testing.assert_array_equal(fitted.unique_times_, reference.unique_times_)
    np.testing.assert_allclose(ours(X, return_array=True), theirs(DUMMIES, return_array=True), rtol=1e-5, atol=1e-5)
    one, other = ours(X)[7], theirs(DUMMIES)[7]
    np.testing.assert_allclose(one([1, 20.25, 300]), other([1, 20.25, 300]), atol=1e-5)
    assert (one(one.x) == one.y).all()
    assert np.ndim(one(20)) == 0
    assert one(0) == ("survival" in method)
    with pytest.raises(ValueError, match="outside the follow-up that the model knows"):
        one(one.x[-1] + 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["cox", "surlonformer", "promise", "cnn-lstm"])
def test_every_kind_predicts_as_its_model_does(kind):
    estimator = FederatedSurvival(kind, [50, 100], settings={"training": {"max_steps": 3}}).fit(X, Y)
    rows = surlon.predict(estimator.model_, X[:20], horizons=100)
    np.testing.assert_allclose(estimator.predict(X[:20]), rows.risk_score, atol=1e-9)
    np.testing.assert_allclose([f(100) for f in estimator.predict_survival_function(X[:20])], rows.survival, atol=1e-9)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5), st.sampled_from([0, 6e-9, 12e-9, 1, 2])), min_size=2))
def test_concordance_treats_ties_as_scikit_survival_does(patients):
    event, time, risk = (np.array(column) for column in zip(*patients, strict=True))
    assume(event.any() and time[event].min() < time.max())
    theirs = metrics.concordance_index_censored(event, time, risk)[0]
    assert concordance_index(event, time, risk) == pytest.approx(theirs, abs=1e-12)


def test_events_at_time_zero_and_repeated_rows_count():
    rows = np.random.default_rng(1).integers(0, ROWS, ROWS)
    y = Y[rows]
    y["time"][:25] = 0
    assert y["event"][:25].sum() not in (0, 25)
    theirs = CoxPHSurvivalAnalysis().fit(DUMMIES.iloc[rows], y).predict(DUMMIES)
    assert_same_scores(exact().fit(X.iloc[rows], y).predict(X), theirs)


@pytest.mark.parametrize(
    "form",
    [
        lambda: X.astype({"age": "Float64", "stage": "category", "smokes": "boolean"}),
        lambda: X.assign(stage=X.stage.map({"I": "NA", "II": "none", "III": "unknown"})),
        lambda: X.assign(stage=X.stage.str.len().astype("category")),
        lambda: X.set_axis(["time", "Event", "site"], axis=1).rename_axis("time"),
        lambda: X.set_axis(["a.b", "a_b", " row "], axis=1),
        lambda: X.set_axis([2, 0, 1], axis=1),
        lambda: X.to_numpy(),
        lambda: X.to_numpy().tolist(),
        lambda: csr_matrix(DUMMIES),
    ],
)
def test_every_form_of_x_gives_the_same_model(fitted, form):
    assert_same_scores(exact().fit(form(), Y, groups=SITES).predict(form()), fitted.predict(X))


def test_rows_keep_their_order_and_columns_are_found_by_name(fitted):
    order = np.random.default_rng(2).integers(0, ROWS, 300)
    assert (fitted.predict(X.iloc[order, ::-1].assign(other=1)) == fitted.predict(X)[order]).all()
    numbered = DUMMIES.set_axis(range(4), axis=1)
    estimator = clone(fitted).fit(DUMMIES, Y).fit(numbered, Y)
    assert (estimator.predict(numbered.iloc[:, ::-1]) == estimator.predict(numbered)).all()
    assert not hasattr(estimator, "feature_names_in_")
    with pytest.warns(UserWarning, match="matched by position"):
        assert (fitted.predict(X.to_numpy()) == fitted.predict(X)).all()


def test_a_missing_value_is_the_training_mean(fitted):
    holes = X.assign(age=X.age.mask(np.arange(ROWS) % 5 == 0))
    filled = holes.fillna({"age": holes.age.mean()})
    assert_same_scores(exact().fit(holes, Y).predict(holes), exact().fit(filled, Y).predict(filled))
    blank = pd.DataFrame({"age": [None, X.age.iloc[0]], "stage": [None, X.stage.iloc[0]], "smokes": [None, True]})
    expected = [fitted.predict(X).mean(), fitted.predict(X[:1].assign(smokes=True))[0]]
    np.testing.assert_allclose(fitted.predict(blank), expected, atol=1e-6)


def test_a_column_that_is_left_out_is_named():
    with pytest.warns(UserWarning, match="'ward' is not used"):
        exact().fit(X.assign(ward=1), Y)


def test_weights_are_not_ignored(fitted):
    with pytest.raises(ValueError, match="Leave sample_weight out"):
        fitted.score(X, Y, np.ones(ROWS))


def test_clones_and_pickles(fitted):
    assert (pickle.loads(pickle.dumps(fitted)).predict(X) == fitted.predict(X)).all()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    curve = fitted.predict_survival_function(X)[0]
    assert pickle.loads(pickle.dumps(curve))(50) == curve(50)


def test_the_sites_reach_the_federation(fitted, site_sizes):
    encoder = make_column_transformer((OneHotEncoder(drop="first"), ["stage"]), remainder="passthrough")
    pipeline = Pipeline([("encode", encoder), ("model", exact(n_sites=2))])
    assert_same_scores(pipeline.fit(X, Y, model__groups=SITES).predict(X), fitted.predict(X))
    pipeline.fit(X, Y)
    with sklearn.config_context(enable_metadata_routing=True):
        cross_val_score(pipeline, X, Y, cv=GroupKFold(3), params={"groups": SITES}, error_score="raise")
    a, b, c = sorted(np.unique(SITES, return_counts=True)[1])
    assert site_sizes[:2] == [[a, b, c], [ROWS / 2, ROWS / 2]]
    assert sorted(site_sizes[2:]) == [[a, b], [a, c], [b, c]]


def test_cross_validation_in_two_processes():
    folds = {"groups": SITES, "cv": GroupKFold(3), "error_score": "raise"}
    ours = cross_val_score(exact(), X, Y, params={"groups": SITES}, n_jobs=2, **folds)
    np.testing.assert_allclose(ours, cross_val_score(CoxPHSurvivalAnalysis(), DUMMIES, Y, **folds), atol=1e-9)


def test_a_search_rejects_a_penalty_that_removes_every_input():
    grid = {"penalizer": np.array([100, 0.01]), "l1_ratio": [1], "n_sites": np.array([2]), "kind": ["cox"]}
    search = GridSearchCV(FederatedSurvival("promise"), grid, cv=KFold(2), error_score="raise").fit(X, Y)
    assert search.cv_results_["mean_test_score"][0] == 0.5
    assert search.best_params_["penalizer"] == 0.01


@pytest.mark.parametrize(
    "wrap",
    [
        lambda estimator: metrics.as_concordance_index_ipcw_scorer(estimator, tau=300),
        lambda estimator: metrics.as_cumulative_dynamic_auc_scorer(estimator, [50, 100, 200]),
        lambda estimator: metrics.as_integrated_brier_score_scorer(estimator, [50, 100, 200]),
    ],
)
def test_scikit_survivals_scorers(wrap):
    theirs = wrap(CoxPHSurvivalAnalysis()).fit(DUMMIES, Y).score(DUMMIES, Y)
    assert wrap(exact()).fit(X, Y, groups=SITES).score(X, Y) == pytest.approx(theirs, abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_private_fit_is_noisy_and_keeps_no_patients_time():
    private = FederatedSurvival(horizons=100, epsilon=50, bounds={"age": (40, 100)}, expected_patients=250)
    declared = X.astype({"stage": "category"})
    one, other = (clone(private).fit(declared, Y, groups=SITES) for _ in range(2))
    assert one.score(X, Y) > 0.6
    assert (one.predict(X) != other.predict(X)).any()
    assert (one.unique_times_ == one.model_.baseline.edges[: len(one.unique_times_)]).all()
    assert 0 < one.predict_survival_function(X)[0](100) < 1
    with pytest.raises(ValueError, match="levels that are read from the data are not private"):
        private.fit(X, Y)
    with pytest.raises(ValueError, match="epsilon needs horizons"):
        private.set_params(horizons=None).fit(declared, Y)


def outcome(event=Y["event"], time=Y["time"]):
    return np.rec.fromarrays([event, time], names="event,time")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"y": None}, "y is missing. Give a structured array"),
        ({"y": pd.DataFrame(Y)}, "y is a DataFrame"),
        ({"y": Y["time"]}, "0 named fields"),
        ({"y": Y[["time", "event"]]}, "first field, 'time', holds float64"),
        ({"y": outcome(time=Y["time"].astype("m8[D]"))}, "not numbers"),
        ({"y": outcome(time=-Y["time"])}, "row 0: the time is -"),
        ({"y": outcome(time=Y["time"] * np.nan)}, "the time is nan"),
        ({"y": outcome(event=np.zeros(ROWS, bool))}, "no event"),
        ({"y": Y[1:]}, "239 outcomes"),
        ({"groups": SITES[1:]}, "the site of each row"),
        ({"groups": [*SITES[1:], None]}, "row 239: the site is missing"),
        ({"X": X.age}, "X has shape"),
        ({"X": X.set_axis(["a", "a", "b"], axis=1)}, "repeated column names: 'a'"),
        ({"X": X.assign(seen=pd.Timestamp("2020-01-01"))}, "'seen' holds datetime64"),
        ({"X": X.assign(age=["old", *X.age[1:]])}, "'age' holds mixed"),
        ({"X": X.astype({"age": str})}, "convert it if they are numbers"),
        ({"X": X.assign(age=np.inf)}, "'age' is infinite"),
        ({"X": X.assign(time=Y["time"])}, "'time' restates the follow-up"),
    ],
)
def test_wrong_data_is_refused_with_the_cause(arguments, words):
    with pytest.raises(ValueError, match=words):
        exact().fit(**({"X": X, "y": Y} | arguments))


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"penalizer": -1}, "penalizer"),
        ({"settings": {"training": {"penalizer": 1}}}, "parameter `penalizer`"),
        ({"settings": {"prediction": {"landmarks": [30]}}}, "landmarks cannot be set"),
        ({"settings": {"data": {"include": {"age": {"min": 70}}}}}, "include cannot be set"),
        ({"settings": {"prediction": {"visit_window": 30}}}, "visit_window cannot be set"),
        ({"settings": {"max_steps": 3}}, "a study's tables"),
        ({"settings": {"training": {"max_step": 3}}}, "Did you mean 'max_steps'"),
    ],
)
def test_wrong_parameters_are_refused_with_the_cause(parameters, words):
    with pytest.raises(ValueError, match=words):
        FederatedSurvival(**parameters).fit(X, Y)


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (X.assign(stage="unknown"), "'unknown', a level that fit did not see"),
        (X.drop(columns="age"), "no column 'age'"),
        (X.assign(age="old"), "in fit it held numbers"),
        (DUMMIES.to_numpy(), "X has 4 features"),
    ],
)
def test_unlike_patients_are_refused_with_the_cause(fitted, frame, words):
    with pytest.raises(surlon.UserError, match=words):
        fitted.predict(frame)
