"""The linear score's prior scales and penalty, from the likelihood's first two derivatives at zero alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.core.lockstep import map_together, together
from surlon.estimation.job import Job
from surlon.estimation.marginal_likelihood import Evidence, Grouping
from surlon.estimation.prior_scale import block_scale, patch_scale
from surlon.estimation.quasi_newton import minimise
from surlon.estimation.scaling import fit_features, screened
from surlon.features.cells import NullModel
from surlon.features.design import Design
from surlon.features.scaling import Scaling, gain_of
from surlon.features.table import input_of_columns
from surlon.models.optimisers import ElasticNet
from surlon.models.prior import Prior
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.null_model import SEARCH_STEPS, Information, QuadraticLoss, ScoreSums, is_narrow
from surlon.study.schema import Study
from surlon.survival.cox import RiskSets

# Candidate penalties, in units that follow the number of events: the prior precision of a standardised coefficient
# under L2, and the z-score that a feature must pass under L1.
_PRECISIONS = 3.0 ** np.arange(1, 8)
_THRESHOLDS = np.array([0.5, 0.8, 1.1, 1.5, 2, 2.6, 3.4])
_CAUTION = 0.5
"""In log likelihood, for each step to a heavier ridge. Few events often favour a light penalty by luck alone."""
_FINE_PRECISIONS = np.geomspace(1, _PRECISIONS[-1], 36)
_BLOCK_FIRMNESS, _INPUT_FIRMNESS = 1, 2
_HEAVIER = 1.5
"""Scales that are fitted to the outcomes take up some of their noise, which a ridge this much heavier gives back."""
_OF_THE_FOLDS = "score statistics of the inner folds"
_SCORE_VARIANCE = 0.5
"""What the prior expects of the linear score where nothing can choose its penalty."""


class FoldScalings(Bundle):
    """What validation stands on, so that no validation patient's outcome has shaped a feature."""

    of_folds: tuple[Scaling, ...]
    """One for all inner folds or, if outcomes were screened, one for each."""
    unscreened: Scaling


def fold_scalings(job: Job, scaling: Scaling, nulls: tuple[NullModel, ...]) -> FoldScalings:
    """`scaling` with its screening repeated on each inner fold's own training patients, and with none."""
    ask, study = job.ask, job.study
    each = map_together(lambda null: screened(ask, study, scaling, null), nulls)
    # In turn, because a site keeps one fold's summaries of its scans at a time.
    *of_folds, unscreened = (fit_features(ask, study, job.training, own) for own in (*each, scaling.replace(groups={})))
    return FoldScalings(of_folds=tuple(of_folds), unscreened=unscreened)


@dataclass(frozen=True)
class InnerFolds:
    """Those whose validation patients have enough events to be summed."""

    training: PooledLikelihood
    validation: PooledLikelihood

    def first(self, count: int) -> "InnerFolds":
        own = range(min(len(self.training.selections), count))
        return InnerFolds(self.training.only(*own), self.validation.only(*own))


class Choice(Bundle):
    """For all training patients, and then, if they had a part in it, for those outside each inner fold."""

    prior: Prior
    penalizer: float
    l1_ratio: float
    start: Array
    """(selections, 1, coefficients)"""
    curvature: Array | None = None
    """(coefficients, coefficients) of the loss for each event, if the design is narrow."""
    stretch: float = 1
    """A factor on the fitted weights."""
    strongest: str = ""
    """The blocks of features with the largest prior scales."""


def choose_penalty(
    job: Job, scaling: Scaling, everyone: PooledLikelihood, folds: InnerFolds | None, scalings: FoldScalings
) -> Choice:
    """A narrow table's penalty maximises the marginal likelihood. Any other is cross-validated, given `folds`."""
    study, design, sets = job.study, Design(job.study, scaling), everyone.risk_sets[0]
    mixes, blocks, patches = _mixes(job, design, Design(study, scalings.unscreened))

    def statistics(what: str, likelihood: PooledLikelihood, own: tuple[Scaling, ...]) -> Floats:
        return job.remember(what, lambda: job.ask(ScoreSums(nulls=likelihood.nulls, scalings=own, mixes=mixes)))

    def prior_of(sums: Floats) -> tuple[Prior, Floats]:
        squares, chance = sums[:, 0] ** 2, sums[:, 1]
        by_block = block_scale(squares, chance, blocks)
        return Prior(
            mixes=mixes, scale=(by_block * patch_scale(squares, chance, by_block, patches))[:, None]
        ), by_block[0]

    penalizers, ratios = _candidates(study, sets.distinct_events)
    active, patients = int(np.count_nonzero(scaling.feature_gain)), sets.exits.sum(axis=1).max()
    narrow = (
        is_narrow(patients, active, len(design.columns))
        and Information.applies_to(study)
        and not len(mixes)
        and not ratios.any()
        and scalings.unscreened is scaling
    )
    needs_folds = study.summarises and active if narrow else len(penalizers) > 1 or study.cross_fits
    question = Information(nulls=everyone.nulls, scalings=(scaling,))
    pooled, information, by_fold = together(
        lambda: statistics("score statistics", everyone, (scaling,)),
        lambda: job.remember("information", lambda: job.ask(question)) if narrow else None,
        lambda: statistics(_OF_THE_FOLDS, folds.training, scalings.of_folds) if folds and needs_folds else None,
    )
    prior, by_block = prior_of(pooled)
    if study.training.penalizer is not None and not study.cross_fits:
        prior, by_block = prior.replace(scale=np.ones_like(prior.scale)), by_block[:0]  # The plain elastic net.
    choice = Choice(
        prior=prior,
        penalizer=penalizers[2 % len(penalizers)],
        l1_ratio=ratios[0],
        start=0 * prior.scale,
        strongest=_largest(by_block, blocks),
    )

    if information is not None:
        if not (study.summarises and active):
            return _by_marginal_likelihood(study, choice, Evidence.of(pooled[0], information[:-1, :-1]), sets)
        sums, shares = pooled, np.ones(1)
        if folds and by_fold is not None:
            # So many scales, fitted to a fold's own outcomes, would flatter the linear score beside the network.
            sums = np.concatenate([sums, by_fold])
            shares = np.append(shares, folds.training.terms / everyone.terms[0])
        evidence = [
            Evidence.of(own, share * information[:-1, :-1]).centred(share * information[-1])
            for own, share in zip(sums, shares, strict=True)
        ]
        return _with_fitted_scales(design, choice, evidence, sets)
    if folds is None or by_fold is None:
        if study.training.penalizer is None and not ratios[0]:
            precision = (prior.scale[0, 0, : len(design.columns)] ** 2) @ (scaling.feature_gain != 0) / _SCORE_VARIANCE
            choice = choice.replace(penalizer=float(np.clip(precision, *_PRECISIONS[[0, -1]]) / sets.distinct_events))
        return choice

    of_folds = prior_of(by_fold)[0]
    fitted, score, information = _cross_validate(
        job, folds, everyone.nulls[0], scalings.of_folds, of_folds, ElasticNet.of(penalizers[:, None], ratios[:, None])
    )
    stretch = _stretches(score, information) if study.training.penalizer is None else np.ones(1)
    losses = stretch * (stretch * information / 2 - score) - _CAUTION * np.arange(len(ratios)) * (ratios == 0)
    at = int(losses.round(6).argmin())
    return choice.replace(
        prior=prior.replace(scale=np.concatenate([prior.scale, of_folds.scale])),
        penalizer=penalizers[at],
        l1_ratio=ratios[at],
        stretch=stretch[at],
        start=np.vstack([fitted[:, at].mean(0), fitted[:, at]])[:, None],
    )


def _by_marginal_likelihood(study: Study, choice: Choice, evidence: Evidence, sets: RiskSets) -> Choice:
    scale, penalizer = choice.prior.scale[0, 0], study.training.penalizer
    if penalizer is None:
        penalizer = evidence.best_precision(scale, _precisions(sets)) / sets.event_terms
    return choice.replace(penalizer=penalizer, curvature=evidence.curvature(scale) / sets.event_terms)


def _with_fitted_scales(design: Design, choice: Choice, evidence: list[Evidence], sets: RiskSets) -> Choice:
    """Each block and each input gets a prior scale too. `evidence` is everyone's, and then the inner folds'."""
    mixes, categories = _first_levels(design)
    blocks = np.append(design.of_columns("block"), ["table level"] * len(mixes))
    guess = np.append(design.of_columns("scale") * (design.scaling.feature_gain != 0), np.ones(len(mixes)))
    inputs = np.append(design.of_columns("input"), categories)
    # A plug-in's columns name no input, so each is its own.
    inputs = np.where(inputs < 0, -1 - np.arange(len(inputs)), inputs)
    groupings = Grouping(blocks, _BLOCK_FIRMNESS), Grouping(inputs, _INPUT_FIRMNESS)
    evidence = [each.with_mixes(mixes) for each in evidence]
    scales = np.stack([each.fitted_scales(guess, _precisions(sets), groupings) for each in evidence])
    largest, penalizer = scales[0].max(), design.study.training.penalizer
    scales = scales[:, None] / largest
    return choice.replace(
        prior=Prior(mixes=mixes, scale=scales),
        penalizer=_HEAVIER / largest**2 / sets.event_terms if penalizer is None else penalizer,
        start=0 * scales,
        curvature=evidence[0].curvature(scales[0, 0]) / sets.event_terms,
        strongest=_largest(scales[0, 0], blocks),
    )


def _first_levels(design: Design) -> tuple[Floats, NDArray[np.int64]]:
    """(mixes, features) for each category with several indicators, their sum; and its place among the inputs.

    The sum stands for the first level, which has no indicator. It could otherwise differ from the rest only if they
    all had large coefficients.
    """
    inputs = input_of_columns(design.study)
    spread = gain_of(design.scaling.table_gain[0] * (design.scaling.feature_gain[: len(inputs)] != 0), 0)
    categories = np.flatnonzero(np.bincount(inputs, spread > 0) > 1)
    mixes = np.zeros((len(categories), len(design.columns)))
    mixes[:, : len(inputs)] = 2 * spread * (inputs == categories[:, None])
    return mixes, categories


def _precisions(sets: RiskSets) -> Floats:
    return _FINE_PRECISIONS * sets.event_terms / sets.distinct_events


def _largest(scales: Floats, blocks: NDArray[np.str_]) -> str:
    """The blocks with the largest prior scales, if there are several."""
    by_block = {name: scales[blocks == name].max() for name in blocks[: len(scales)]}
    best = sorted(((value, name) for name, value in by_block.items() if value), reverse=True)[:4]
    return ", ".join(f"{name} ({value:.2f})" for value, name in best) * (len(best) > 1)


def _cross_validate(
    job: Job, folds: InnerFolds, null: NullModel, scalings: tuple[Scaling, ...], prior: Prior, penalty: ElasticNet
) -> tuple[Floats, Floats, Floats]:
    """All folds and penalties in the same trips.

    Returns the coefficients (folds, penalties, …), and for each penalty the validation patients' score statistic and
    information about a factor on the linear score.
    """

    def ask(nulls: tuple[NullModel, ...], coefficients: Floats, *, gradient: bool) -> Floats:
        weights = prior.weights(coefficients)
        return job.ask(QuadraticLoss(nulls=nulls, scalings=scalings, weights=weights, gradient=gradient))

    def loss_and_gradient(coefficients: Floats) -> tuple[Floats, Floats]:
        sums = ask(folds.training.nulls, coefficients, gradient=True) / folds.training.terms[:, None, None]
        return sums[..., 0], prior.by_coefficient(sums[..., 1:])

    zeros = np.zeros((len(prior.scale), len(penalty.l1), prior.scale.shape[-1]))
    fitted = minimise(job, "choosing the penalty", loss_and_gradient, penalty, zeros, SEARCH_STEPS, 1e-3).weights

    # A small fold's own cells would hide who failed early. Everyone's hazard does not, and shows nothing new.
    nulls = tuple(null.replace(cells=null.cells.replace(selection=each)) for each in folds.validation.selections)
    sums = job.remember("validation", lambda: ask(nulls, fitted, gradient=False))
    residual, product, expected, total, squares = np.moveaxis(sums, -1, 0)
    # Each fold's baseline takes up the scores' mean.
    mean = total / np.maximum(expected, 1e-300)
    return fitted, (product - mean * residual).sum(0), (squares - mean * total).sum(0)


def _stretches(score: Floats, information: Floats) -> Floats:
    """The factor that validation patients want on each linear score, less what chance could ask for. At least 1.

    A heavy penalty often finds the best direction, and leaves the risks far too close together.
    """
    sure = score > np.sqrt(information.clip(1e-12))
    return np.maximum(np.divide(score**2 - information, score * information, out=np.ones_like(score), where=sure), 1)


def _mixes(job: Job, design: Design, unscreened: Design) -> tuple[Floats, NDArray[np.str_], NDArray[np.int64]]:
    """(mixes, features) the slope components; and the block and the patch of each feature, and then of each mix."""
    patterns = job.remember("slope components", lambda: _slope_components(job, design, unscreened))
    of_mixes = [f"slope component {number + 1}" for number, views in enumerate(patterns) for _ in views]
    patches = np.append(design.of_columns("patch"), np.full(len(of_mixes), -1))
    return patterns.reshape(-1, len(design.columns)), np.append(design.of_columns("block"), of_mixes), patches


def _slope_components(job: Job, design: Design, unscreened: Design) -> Floats:
    """(patterns, 2, features) found without outcomes, so that all folds can share them."""
    found, place = [], {column.name: at for at, column in enumerate(design.columns)}
    for group in unscreened.groups:
        own = group.slope_components(job.ask, job.training)
        found.append(np.zeros((*own.shape[:2], len(design.columns))))
        found[-1][..., [place[column.name] for column in group.columns()]] = own
    return np.concatenate(found)


def _candidates(study: Study, events: float) -> tuple[Floats, Floats]:
    """Pairs of penalizer and l1_ratio."""
    ratios = np.array(study.l1_ratios("linear score"), np.float64)[:, None]
    if study.training.penalizer is not None:
        return np.array([study.training.penalizer]), ratios[0]
    penalizers = 1 / (ratios * np.sqrt(events) / _THRESHOLDS + (1 - ratios) ** 4 * events / _PRECISIONS)
    return penalizers.ravel(), np.broadcast_to(ratios, penalizers.shape).ravel()
