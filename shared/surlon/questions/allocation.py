"""How a study's budget is spent. It follows from the study file alone, so every site works it out for itself."""

from functools import lru_cache
from math import ceil, floor, log1p, log10, sqrt
from typing import Literal, get_args

import numpy as np

from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE, Selection, hazards, tests, trainings
from surlon.features.design import Design
from surlon.features.group import Column
from surlon.features.scaling import lacks_range
from surlon.models.predictor import build_network
from surlon.privacy.accounting import mu_for
from surlon.privacy.budget import Budget
from surlon.privacy.release import Gaussian
from surlon.questions.shares import shares_of
from surlon.study.schema import Study
from surlon.survival.grid import snap

Stage = Literal[
    "cohort flow",
    "life table",
    "normalisation",
    "relevance",
    "linear score",
    "network",
    "baseline",
    "score spread",
    "score tables",
]

USUAL_SITES = 4
"""The plan may not depend on the roster, so what it decides is decided for this many sites."""
LEAST_SIGNAL = 20
_MARGIN = 0.998
"""Leaves room for the rounding of any other accountant that checks the budget."""
_FLOW_SHARE = 0.02
_NETWORK_SHARE = 0.35
_COMPETING_SHARE = 0.4
_MOST_BEFORE_TRAINING = 0.65
_FEW_FEATURES = 50
TEST_SHARES: dict[Stage, float] = {"score spread": 0.1, "score tables": 0.9}
_STEPS: dict[Stage, int] = {"normalisation": 4, "relevance": 4, "baseline": 2}
_STEPS_WITHOUT_RANGES = 16
"""The search for ranges takes as many as the data need, and the moments get the rest."""
_FEWEST_STEPS, _MOST_STEPS, _FEWEST_ROUNDS = 60, 300, 10
_FEWEST_PIECES, _FEWEST_PIECES_WITH_ENTRY, _MOST_PIECES = 4, 12, 24
_SCARCE_FOR_RANGES, _CROWDED = (2e-5, 2e-4), (0.25, 1)
"""Where a budget turns from ample to scarce: in ranges to find over signal², and in features over affordable ones."""


def is_shared(study: Study, stage: Stage) -> bool:
    """Local steps feed a site's own noise back through its own data, so no other site's noise adds to it."""
    local = study.training.strategy != "exact" and stage in ("linear score", "network")
    return study.privacy.colluding_sites is not None and not local


def whole_noises(study: Study, sites: int, stage: Stage = "linear score") -> float:
    """The variance in a total over so many sites, as a multiple of the release's. Raises `UserError` on too few."""
    honest = study.privacy.honest_sites(sites)
    return sites / honest if is_shared(study, stage) else sites


def require_enough_budget(study: Study, sites: int | None = None) -> None:
    """Refuse a study whose answers would be noise alone, at so many sites or else at any number."""
    privacy = study.privacy
    assert privacy.epsilon and privacy.expected_patients
    if (signal := _signal(study) / sqrt(whole_noises(study, sites) if sites else 1)) < LEAST_SIGNAL:
        needed = ceil(privacy.expected_patients * LEAST_SIGNAL / signal)
        where = f" at {sites} sites" if sites and sites > 1 else ""
        raise UserError(
            f"[privacy] epsilon = {privacy.epsilon:g} is too small to learn anything from "
            f"{privacy.expected_patients:,} expected patients{where}: the noise "
            f"would drown every sum. Raise epsilon, or find at least {needed:,} patients."
            + (" A single split in place of [evaluation] folds also helps." if study.evaluation.folds else "")
        )


def budget_of(study: Study) -> Budget:
    return _cached(study.model_dump_json(exclude={"scans": {"template_image"}}))


@lru_cache(maxsize=16)
def _cached(settings: str) -> Budget:
    study = Study.model_validate_json(settings)
    require_enough_budget(study)
    assert study.privacy.epsilon
    budget = Budget(
        epsilon=study.privacy.epsilon, delta=study.privacy.delta, releases=(), signal=_signal(study), pieces=()
    )
    stages = _training_shares(study, budget)
    budgets = [(selection, _of_cause(study, stages, selection)) for selection in hazards(study)]
    budgets += [(test, TEST_SHARES) for test in tests(study)]
    releases = [_release(study, budget, "cohort flow", EVERYONE, _FLOW_SHARE * _mu(study) ** 2)] + [
        _release(study, budget, stage, selection, share * _mu_of_a_model(study) ** 2)
        for selection, shares in budgets
        for stage, share in shares.items()
    ]
    return _calibrated(budget.replace(releases=tuple(releases), pieces=hazard_pieces(study, budget.plenty)))


def worst_epsilon(study: Study, sites: int) -> float:
    """The ε at so many sites, if all others collude with the coordinator."""
    return _worst_case(budget_of(study), study.privacy.honest_sites(sites))


_worst_case = lru_cache(maxsize=16)(Budget.worst_case)


def _mu(study: Study) -> float:
    assert study.privacy.epsilon
    return _MARGIN * mu_for(study.privacy.epsilon, study.privacy.delta)


def _mu_of_a_model(study: Study) -> float:
    """With k folds a patient trains k − 1 of their models and the final one, and is tested once."""
    uses = study.evaluation.folds + 1 if study.evaluation.folds else 1
    return _mu(study) * sqrt((1 - _FLOW_SHARE) / uses)


def training_patients(study: Study, selection: Selection) -> float:
    assert study.privacy.expected_patients
    folds = study.evaluation.folds
    held_out = 0 if selection.role == "all" else 1 / folds if folds else study.evaluation.test_fraction
    return study.privacy.expected_patients * (1 - held_out)


def _signal(study: Study) -> float:
    return training_patients(study, trainings(study)[0]) * _mu_of_a_model(study)


def _training_shares(study: Study, budget: Budget) -> dict[Stage, float]:
    """The shares of μ² that one model's stages get."""
    planned, crowding = shares_of(study), len(_candidates(study)) / budget.affordable_weights(USUAL_SITES)
    normalisation = _between(planned.normalisation, lacks_range(study).sum() / budget.signal**2, _SCARCE_FOR_RANGES)
    shares: dict[Stage, float] = {
        "life table": planned.life_table,
        "normalisation": normalisation,
        "relevance": min(_between(planned.relevance, crowding, _CROWDED), _MOST_BEFORE_TRAINING - normalisation),
        "baseline": planned.baseline,
    }
    shares["linear score"] = round(1 - sum(shares.values()), 2)
    few_features = planned.skips_relevance and has_few_features(study, budget)
    if study.training.penalizer is not None or not study.model.linear_path or few_features:
        shares["linear score"] += shares.pop("relevance")
    if not study.model.linear_path:
        shares["network"] = shares.pop("linear score")
    elif _trains_network(study, budget):
        shares = {stage: share * (1 - _NETWORK_SHARE) for stage, share in shares.items()} | {"network": _NETWORK_SHARE}
    return {stage: shares[stage] for stage in get_args(Stage) if stage in shares}


def _of_cause(study: Study, shares: dict[Stage, float], selection: Selection) -> dict[Stage, float]:
    """The two causes' models share each stage, but are normalised only once."""
    if not study.data.has_competing:
        return shares
    if selection.cause:
        return {stage: _COMPETING_SHARE * share for stage, share in shares.items() if stage != "normalisation"}
    return {stage: share * (1 - _COMPETING_SHARE * (stage != "normalisation")) for stage, share in shares.items()}


def _candidates(study: Study) -> list[Column]:
    """The features that a budget could pay for."""
    return [column for column in Design.blank(study).columns if column.fineness < np.inf]


def has_few_features(study: Study, budget: Budget) -> bool:
    """Whether they are best treated alike. Among many, or several sorts, most are idle however small the noise."""
    columns, most = _candidates(study), min(_FEW_FEATURES, _CROWDED[0] * budget.affordable_weights(USUAL_SITES))
    return len(columns) <= most and len({column.block for column in columns}) == 1


def _between(shares: tuple[float, float], scarcity: float, ends: tuple[float, float]) -> float:
    return round(float(np.interp(np.log(max(scarcity, ends[0])), np.log(ends), shares)), 2)


def _trains_network(study: Study, budget: Budget) -> bool:
    if study.kind.network is None or study.privacy.train_network is not None:
        return bool(study.privacy.train_network)
    return len(build_network(study).vector()) <= _NETWORK_SHARE * budget.affordable_weights(USUAL_SITES)


def hazard_pieces(study: Study, plenty: float) -> tuple[float, ...]:
    """Short at first, like the horizons. The last reaches past them, since later events also tell who is at risk."""
    prediction, count = study.prediction, round(_FEWEST_PIECES + (_MOST_PIECES - _FEWEST_PIECES) * plenty)
    longest = prediction.horizons[-1]
    end = max(2 * longest, longest + prediction.starts[-1] - prediction.starts[0])
    if study.data.entry:
        # Patients may be at risk in only a part of a long piece, as on a scale of age.
        within = np.linspace(0, longest, max(count, _FEWEST_PIECES_WITH_ENTRY) + 1)
        return tuple(snap([*within, *(longest + (end - longest) * np.array([1 / 9, 1 / 3, 1]))]).tolist())
    return tuple(snap([*(longest * np.linspace(0, 1, count) ** 1.5), end]).tolist())


def _release(study: Study, budget: Budget, stage: Stage, selection: Selection, mu_squared: float) -> Gaussian:
    landmarks, training, plenty = len(study.prediction.landmarks), study.training, budget.plenty
    steps, in_answer, rate = _STEPS.get(stage, 1), 1, 1.0
    if stage == "normalisation" and lacks_range(study).any():
        steps = _STEPS_WITHOUT_RANGES
    if stage == "baseline" and "network" in _training_shares(study, budget):
        steps += 1
    if stage in ("linear score", "network"):
        steps = round(_FEWEST_STEPS + (_MOST_STEPS - _FEWEST_STEPS) * plenty)
        if stage == "network":
            steps = min(steps, training.max_steps)
            rate = min(1, _rounded_up(training.batch_size / training_patients(study, selection)))
        if training.strategy != "exact":
            in_answer = min(training.local_epochs * round(1 / rate), ceil(steps / _FEWEST_ROUNDS))
            steps = ceil(steps / in_answer) * in_answer
    # Clipping harder spends less on noise, and biases the fit more.
    sensitivity = {
        "cohort flow": sqrt(landmarks),
        "life table": sqrt(landmarks * (2 if study.data.entry else 1)),
        "relevance": shares_of(study).clip,
        "linear score": shares_of(study).clip,
        "baseline": sqrt(landmarks) * (1.5 + 2 * plenty),
    }.get(stage, 1.0)
    return Gaussian(
        name=release_name(study, stage, selection),
        roles=_roles(study, selection),
        sensitivity=_rounded_up(sensitivity),
        # With sampling this is a first guess, from the central limit theorem (Bu et al., 2020).
        noise_multiplier=_rounded_up(
            sqrt(steps / mu_squared) if rate == 1 else log1p(mu_squared / steps / rate**2) ** -0.5
        ),
        sample_rate=rate,
        steps=steps,
        steps_in_answer=in_answer,
        shared=is_shared(study, stage),
    )


def _calibrated(budget: Budget) -> Budget:
    """Raise the noise of the sampled releases until the accountant agrees that no role costs more than ε."""
    if all(release.sample_rate == 1 for release in budget.releases):
        return budget

    def scaled(factor: float) -> Budget:
        def noisier(release: Gaussian) -> Gaussian:
            return release.replace(noise_multiplier=_rounded_up(release.noise_multiplier * factor))

        return budget.replace(releases=tuple(r if r.sample_rate == 1 else noisier(r) for r in budget.releases))

    factor, step = 1.01, 0.02
    # Folds cost alike, and a test role has no sampled release, so the first role stands for all.
    while scaled(factor).cost(budget.roles[0]) > budget.epsilon:
        factor, step = factor + step, 2 * step
    return scaled(factor)


def release_name(study: Study, stage: str, selection: Selection) -> str:
    stage = f"competing event: {stage}" if selection.cause else stage
    if not study.evaluation.folds or stage == "cohort flow":
        return stage
    return f"{'final model' if selection.role == 'all' else f'fold {selection.fold + 1}'}: {stage}"


def _roles(study: Study, selection: Selection) -> tuple[str, ...]:
    if not study.evaluation.folds:
        return ("train", "test")[: 1 + study.held_out_folds] if selection.role == "all" else (selection.role,)
    return tuple(
        f"fold {fold + 1}"
        for fold in range(study.evaluation.folds)
        if selection.role == "all" or (fold == selection.fold) == (selection.role == "test")
    )


def _rounded_up(value: float) -> float:
    """To four digits, so that machines whose last bits differ still make the same budget."""
    scale = 10.0 ** (3 - floor(log10(value)))
    return ceil(value * scale - 1e-9) / scale
