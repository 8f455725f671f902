"""Pooled models from other libraries, each tuned on its training patients alone."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis
from sksurv.util import Surv

from surlon.core.arrays import Floats
from surlon_sim.comparison.references import Cohort, trained_deepsurv
from surlon_sim.estimator.concordance import concordance_index

Scores = Callable[[Floats], Floats]

_RIDGES = np.geomspace(10, 1e-4, 16)
_LEAVES, _FOREST_TIMES = (5, 15, 45), 48
_DEPTHS = (1, 2, 4)
_NETWORKS = (((32, 32), 1e-3), ((64,), 1e-3), ((64,), 3e-2))


def _folds(cohort: Cohort, count: int) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    return list(StratifiedKFold(count, shuffle=True, random_state=cohort.seed).split(cohort.inputs, cohort.event))


def ridge(cohort: Cohort) -> Scores:
    """The penalty with the best concordance over five folds."""

    def path(rows: NDArray[np.int64] | slice) -> Floats:
        model = CoxnetSurvivalAnalysis(alphas=_RIDGES, l1_ratio=1e-8, tol=1e-6)
        found = model.fit(cohort.inputs[rows], Surv.from_arrays(cohort.event[rows], cohort.time[rows])).coef_
        # The path ends early once a weaker penalty changes nothing.
        return np.pad(found, ((0, 0), (0, len(_RIDGES) - found.shape[1])), "edge")

    by_fold = [
        [concordance_index(cohort.event[fold], cohort.time[fold], own) for own in (cohort.inputs[fold] @ path(rest)).T]
        for rest, fold in _folds(cohort, 5)
    ]
    weights = path(slice(None))[:, np.mean(by_fold, axis=0).argmax()]
    return lambda inputs: inputs @ weights


def forest(cohort: Cohort) -> Scores:
    """The size of leaf with the best concordance out of bag. Times are grouped, as a split costs one step for each."""
    edges = np.quantile(cohort.time[cohort.event], np.linspace(0, 1, _FOREST_TIMES + 1)[1:])
    outcome = Surv.from_arrays(cohort.event, np.searchsorted(edges, cohort.time) + 1)

    def grown(leaf: int, trees: int, *, tuning: bool) -> RandomSurvivalForest:
        model = RandomSurvivalForest(
            trees, min_samples_leaf=leaf, oob_score=tuning, low_memory=True, random_state=cohort.seed
        )
        return model.fit(cohort.inputs, outcome)

    return grown(max(_LEAVES, key=lambda leaf: grown(leaf, 80, tuning=True).oob_score_), 300, tuning=False).predict


def boosting(cohort: Cohort) -> Scores:
    """XGBoost's Cox objective, with the depth and the number of trees that have the best likelihood on three folds."""
    import xgboost

    data = xgboost.DMatrix(cohort.inputs, np.where(cohort.event, cohort.time, -cohort.time))
    shared = {"objective": "survival:cox", "eta": 0.05, "subsample": 0.7, "colsample_bynode": 0.5, "max_bin": 64}
    tried = []
    for depth in _DEPTHS:
        settings = shared | {"max_depth": depth, "min_child_weight": 5, "nthread": 1, "seed": cohort.seed}
        losses = pd.DataFrame(xgboost.cv(settings, data, 1000, folds=_folds(cohort, 3), early_stopping_rounds=30))
        tried.append((losses["test-cox-nloglik-mean"].iloc[-1], len(losses), settings))
    _, trees, settings = min(tried, key=lambda each: each[0])
    model = xgboost.train(settings, data, trees)
    return lambda inputs: model.predict(xgboost.DMatrix(inputs), output_margin=True)


def deepsurv(cohort: Cohort) -> Scores:
    """The layers and the weight decay with the best loss on the fifth of the patients that stops the training."""
    models = [trained_deepsurv(cohort, hidden=hidden, weight_decay=decay) for hidden, decay in _NETWORKS]
    model = min(models, key=lambda each: each.log.to_pandas()["val_loss"].min())
    return lambda inputs: model.predict(np.float32(inputs))[:, 0]


REFERENCES = {"Ridge Cox": ridge, "Forest": forest, "Boosting": boosting, "DeepSurv": deepsurv}


def reference_scores(
    name: str, inputs: pd.DataFrame, time: Floats, event: NDArray[np.bool_], training: NDArray[np.bool_], seed: int
) -> Floats:
    """Of the patients who are not in `training`.

    Every level gets an indicator. A gap gets the median and an indicator, and outliers are damped as surlon's are.
    """
    values = pd.get_dummies(inputs).to_numpy(np.float64)
    prepare = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True), StandardScaler(), FunctionTransformer(np.arcsinh)
    )
    cohort = Cohort(prepare.fit_transform(values[training]), time[training], event[training], seed)
    return np.asarray(REFERENCES[name](cohort)(prepare.transform(values[~training])), np.float64)
