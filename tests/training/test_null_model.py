"""The likelihood's derivatives at zero against loops over patients, and the penalty that they choose."""

import numpy as np
import pytest
from lifelines import NelsonAalenFitter
from scipy.stats import multivariate_normal

import surlon
from surlon.core import blocks
from surlon.estimation import penalty
from surlon.estimation.penalty import FoldScalings, choose_penalty
from surlon.features.design import Design
from surlon.features.workspace import Workspace
from surlon.questions.follow_up import count, shared_grid
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.null_model import Information, QuadraticLoss, ScoreSums
from surlon.questions.scorers import LinearScorer
from training import small

SELECTIONS = small.EVERYONE, small.EVERYONE.replace(inner=2)


class Cohort:
    def __init__(self, **how):
        self.study = small.study(
            model={"changes": True, "summaries": False}, privacy={"min_cell": 1}, prediction={"time_step": 1}
        )
        self.records = surlon.read_records(self.study, small.table(**how))
        self.site, self.scaling = Workspace(self.study, self.records), small.scaling_of(self.study, self.records)
        shares = np.array_split(np.arange(len(self.records)), 3)
        self.sites = [Workspace(self.study, self.records.take(share)) for share in shares]
        edges = shared_grid(self.ask, self.study)
        counts = count(self.ask, edges, SELECTIONS)
        self.likelihood = PooledLikelihood.from_counts(self.ask, self.study, edges, SELECTIONS, counts)
        self.about = {"nulls": self.likelihood.nulls, "scalings": (self.scaling,)}

    def ask(self, question):
        return sum(site.ask(question) for site in self.sites)

    def rows(self, selection):
        """Each patient at each landmark: who, their features, and their expected and observed events."""
        features, (time, event) = Design(self.site.study, self.scaling).of_rows(self.site), self.records.outcome
        for landmark, members in enumerate(self.site.cohort(selection).T):
            curve = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(time[members], event[members])
            for patient in np.flatnonzero(members):
                own = features[self.site.rows.number[patient, landmark]]
                yield patient, own, curve.predict(time[patient]), event[patient]

    def scores(self, selection):
        """(patients, features)"""
        scores = np.zeros((len(self.records), len(self.scaling.feature_mean)))
        for patient, x, expected, observed in self.rows(selection):
            scores[patient] += (observed - expected) * x
        return scores

    def information(self):
        return sum(expected * np.outer(x, x) for _, x, expected, _ in self.rows(small.EVERYONE))


@pytest.fixture(scope="module")
def cohort():
    return Cohort()


@pytest.fixture(autouse=True)
def _blocks_that_would_cut_through_patients(monkeypatch):
    monkeypatch.setattr(blocks, "NUMBERS_IN_A_BLOCK", 1)
    monkeypatch.setattr(blocks, "FEWEST_ROWS", 7)


def test_the_score_sums_equal_a_loop_over_patients(cohort):
    mixes = np.random.default_rng(0).normal(size=(2, len(cohort.scaling.feature_mean)))
    for found, selection in zip(cohort.ask(ScoreSums(mixes=mixes, **cohort.about)), SELECTIONS, strict=True):
        scores = cohort.scores(selection)
        scores = np.hstack([scores, scores @ mixes.T])
        np.testing.assert_allclose(found, [scores.sum(0), (scores**2).sum(0)], atol=1e-8)


def test_the_information_equals_a_loop_over_patients(cohort):
    found = cohort.ask(Information(nulls=cohort.likelihood.nulls[:1], scalings=(cohort.scaling,)))
    np.testing.assert_allclose(found[:-1, :-1], cohort.information(), atol=1e-8)
    totals = sum(expected * np.append(own, 1) for _, own, expected, _ in cohort.rows(small.EVERYONE))
    np.testing.assert_allclose(found[-1], totals, atol=1e-8)


def test_the_quadratic_loss_equals_a_loop_over_patients(cohort):
    weights = np.random.default_rng(0).normal(0, 0.3, (2, 3, len(cohort.scaling.feature_mean)))
    expected = np.zeros((2, 3, 1 + weights.shape[2]))
    parts = np.zeros((2, 3, 5))
    for sums, part, own, selection in zip(expected, parts, weights, SELECTIONS, strict=True):
        for _, x, hazard, event in cohort.rows(selection):
            r = own @ x
            part += r[:, None] ** [0, 1, 0, 1, 2] * np.repeat([event - hazard, hazard], [2, 3])
            sums += np.column_stack([hazard * (r + r**2 / 2) - event * r, np.outer(hazard * (1 + r) - event, x)])
    question = QuadraticLoss(weights=weights, gradient=True, **cohort.about)
    np.testing.assert_allclose(cohort.ask(question), expected, atol=1e-8)
    np.testing.assert_allclose(cohort.ask(question.replace(gradient=False)), parts, atol=1e-8)


def test_at_zero_the_quadratic_loss_has_the_partial_likelihoods_gradient(cohort):
    zeros, likelihood = np.zeros((2, 1, len(cohort.scaling.feature_mean))), cohort.likelihood
    found = cohort.ask(QuadraticLoss(weights=zeros, gradient=True, **cohort.about))[..., 1:]
    expected = likelihood.loss_and_gradient(LinearScorer(scalings=(cohort.scaling,), weights=zeros))[1]
    np.testing.assert_allclose(found / likelihood.terms[:, None, None], expected, atol=1e-10)


def test_the_penalty_makes_the_score_statistic_most_likely():
    chosen = []
    for strength in (1, 0.3):
        cohort = Cohort(patients=250, risk=lambda a, b, strength=strength: strength * (a - b / 2))
        job, scaling, everyone = small.job_of(cohort.study, cohort.records), cohort.scaling, cohort.likelihood.only(0)
        choice = choose_penalty(job, scaling, everyone, None, FoldScalings(of_folds=(scaling,), unscreened=scaling))

        used, sets = scaling.feature_gain > 0, everyone.risk_sets[0]
        scores, information = cohort.scores(small.EVERYONE)[:, used], cohort.information()[used][:, used]
        dispersion, scale = (scores**2).sum() / information.trace(), choice.prior.scale[0, 0, used]
        from_the_prior = information @ np.diag(scale**2) @ information / sets.event_terms
        candidates = penalty._FINE_PRECISIONS / sets.distinct_events
        densities = [
            multivariate_normal.logpdf(scores.sum(0), cov=dispersion * (information + from_the_prior / penalizer))
            for penalizer in candidates
        ]
        assert 0 < np.argmax(densities) < len(candidates) - 1
        assert choice.penalizer == pytest.approx(candidates[np.argmax(densities)], rel=1e-14)
        chosen.append(choice.penalizer)
    assert chosen[1] > chosen[0]
