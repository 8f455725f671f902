"""No validation patient's outcome shapes a feature on which that patient is validated."""

from dataclasses import replace

import numpy as np
import pytest

from surlon.data.cohort.roles import INNER_FOLDS
from surlon.estimation import exact
from surlon.estimation.exact import ExactEstimator
from surlon.estimation.fit import fit_model
from surlon.estimation.penalty import FoldScalings, fold_scalings
from surlon.features.groups import screening
from surlon.questions.null_model import QuadraticLoss
from surlon.questions.out_of_fold import StackingLoss
from surlon.questions.scorers import LinearScorer
from training import small
from training.test_screening import striped

BRIEF = {"max_steps": 1, "penalizer": 0.05, "l1_ratio": 0}


def study_of(**model):
    return small.scan_study(model={"smoothness": 0} | model, training=BRIEF, prediction={"time_step": 1})


def pattern(scaling):
    return scaling.groups["patches"]["pattern"]


def stored_folds(job):
    return job.checkpoint.remember(job.stage("screening within the inner folds"), FoldScalings, pytest.fail).of_folds


def linear_score(study, records, asked=None):
    """The job, everyone's scaling, and the fit."""
    estimator = ExactEstimator(job := small.job_of(study, records, asked))
    scaling = estimator.scaling()
    return job, scaling, estimator.linear_score(scaling)


@pytest.fixture
def credulous(monkeypatch):
    """Screening that lets a third of the noise through."""
    monkeypatch.setattr(screening, "_FALSE_ALARM", 36)


@pytest.mark.parametrize("fold", [0, 3])
def test_a_folds_pattern_ignores_the_outcomes_of_its_validation_patients(fold, credulous):
    study = study_of()
    records = striped(study, 1)
    held_back = small.EVERYONE.replace(inner=fold, validation=True).mask(records, study)
    before, after = (
        [pattern(scaling) for scaling in stored_folds(linear_score(study, each)[0])]
        for each in (records, replace(records, event=records.event ^ held_back))
    )
    unchanged = [np.array_equal(*pair) for pair in zip(before, after, strict=True)]
    assert before[fold].any() and unchanged == [other == fold for other in range(INNER_FOLDS)]


def test_patterns_found_in_noise_do_not_flatter_the_validation_loss(credulous, monkeypatch):
    study = study_of().with_settings(data={"numeric": [], "categorical": {}}, training={"penalizer": 1})
    cohorts = [striped(small.scan_study(), 0, seed=seed) for seed in range(4)]
    cohorts = [replace(each, numeric=each.numeric[:, :0], categorical=each.categorical[:, :0]) for each in cohorts]

    def gain(records):
        """In the validation loss for each event, over a score of zero."""
        job = linear_score(study, records, asked := [])[0]
        (tried,) = (each for each in asked if isinstance(each, QuadraticLoss) and not each.gradient)
        at_zero, fitted = (
            job.inner_folds(validation=True).loss(LinearScorer(scalings=tried.scalings, weights=tried.weights * on))
            for on in (0, 1)
        )
        return (at_zero - fitted).mean()

    honest = list(map(gain, cohorts))
    monkeypatch.setattr(exact, "fold_scalings", lambda *given: fold_scalings(*given).replace(of_folds=(given[1],)))
    assert max(honest) < 0 and np.mean(list(map(gain, cohorts))) > 0.02


@pytest.mark.parametrize("kind", ["surlonformer", "promise"])
def test_the_network_and_the_calibration_are_validated_on_each_folds_own_scaling(kind, credulous, monkeypatch):
    study, asked, calibrated = study_of(kind=kind, calibration="isotonic"), [], []
    fit_calibration = exact.fit_calibration
    monkeypatch.setattr(exact, "fit_calibration", lambda *given: calibrated.append(given[2]) or fit_calibration(*given))
    model = fit_model(job := small.job_of(study, striped(study, 1), asked)).model

    validated = [question.linear for question in asked if isinstance(question, StackingLoss)]
    first = stored_folds(job)[0]
    assert not np.array_equal(pattern(first), pattern(model.predictor.scaling))
    assert [each.contents() for each in validated[0].scalings] == [each.contents() for each in stored_folds(job)]
    assert [each.predictor.scaling.contents() for each in calibrated] == [first.contents()]
