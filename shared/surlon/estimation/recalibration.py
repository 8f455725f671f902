"""`--recalibrate`: a trained model, with the level of its risks set by new patients."""

from contextlib import suppress
from itertools import product

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.errors import UserError
from surlon.data.cohort.roles import Selection
from surlon.estimation.baseline import fit_baseline
from surlon.estimation.harmonisation import harmonised
from surlon.features.question import Ask
from surlon.models.fitted import FittedModel
from surlon.questions.evaluation import PredictionSums, Ranking
from surlon.questions.follow_up import count
from surlon.questions.likelihood import PooledLikelihood
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.isotonic import Calibration
from surlon.survival.metrics.life_table import EVENT, beyond, from_exits, kaplan_meier

_FEWEST_EVENTS = 10
_MOST_ROUNDS = 30
_CLOSE_ENOUGH = 1e-3
_RISKS = np.sin(np.linspace(0, np.pi / 2, 129)[1:-1]) ** 2
"""Where a map has its knots: closest together near 0 and 1, where it bends most."""


def at_new_level(ask: Ask, study: Study, model: FittedModel, selection: Selection, edges: Floats) -> FittedModel:
    """`model` with the same weights, and without its earlier calibration. `study` is the one that the sites read by.

    The new level takes up what these patients' scanners have in common. Their differences become its effects.
    A competing event keeps its level if there are too few to set one.
    """
    selection = selection.replace(cause="event" if study.data.has_competing else None)
    found = _of_one_cause(ask, study, model.of_cause("event"), selection, edges).replace(levels=model.levels)
    if model.competing is None:
        return found
    other = model.of_cause("competing")
    with suppress(_TooFewEventsError):
        other = _of_one_cause(ask, study, other, selection.replace(cause="competing"), edges)
    return found.with_competing(other)


class _TooFewEventsError(UserError):
    pass


def _of_one_cause(ask: Ask, study: Study, model: FittedModel, selection: Selection, edges: Floats) -> FittedModel:
    # The new model may be passed on, so it keeps the stricter of the two studies' small cells.
    min_cell = max(study.privacy.min_cell, model.study.privacy.min_cell)
    counts, fewest = count(ask, edges, [selection]), max(min_cell, _FEWEST_EVENTS)
    _require_events(study, counts[0, ..., 0].sum(1), fewest, "")
    tables, plain = from_exits(counts[0].round()), model.replace(calibration=None, site_baselines={})
    if study.harmonises and model.study.harmonises:
        (null,) = PooledLikelihood.from_counts(ask, study, edges, [selection], counts).nulls
        found = harmonised(ask, study, model.predictor.scaling.replace(scanner_effects=None), null)
        plain = plain.replace(predictor=model.predictor.replace(scaling=found.scaling))
    if plain.proportional:
        careful = plain.replace(study=model.study.with_settings(privacy={"min_cell": min_cell}))
        return plain.replace(baseline=fit_baseline(ask, careful, selection, edges))

    prediction = model.study.prediction
    ends = snap(np.add.outer(prediction.starts, prediction.horizons))
    at_horizons = np.arange(len(ends))[:, None], np.searchsorted(edges, ends, side="right") - 1
    followed = (beyond(tables).numpy()[at_horizons] > 0) & (ends <= snap(model.baseline.follow_up)[:, None])
    events = tables[..., EVENT].cumsum(1).numpy()[at_horizons] * followed
    _require_events(study, events.max(axis=1), fewest, " by a horizon that follow-up passes")
    observed = np.where(events >= fewest, kaplan_meier(tables).numpy()[at_horizons], np.nan)
    return _with_scaled_hazards(ask, study, plain, selection, observed, tables.sum((1, 2)).numpy())


def _require_events(study: Study, events: Floats, fewest: int, when: str) -> None:
    if events.min() < fewest:
        raise _TooFewEventsError(
            f"Landmark {study.prediction.landmarks[events.argmin()]:g} has {events.min():.0f} events{when}, and "
            f"recalibration needs {fewest}. Add patients, or leave out --recalibrate."
        )


def _with_scaled_hazards(
    ask: Ask, study: Study, model: FittedModel, selection: Selection, observed: Floats, patients: Floats
) -> FittedModel:
    """S(h) becomes S(h)^k, with one k for each landmark and horizon that brings the mean to the `observed` survival.

    A mixture has no Breslow baseline of its own, and this is what a new one does to a Cox model. Where `observed` is
    NaN, k comes from the neighbouring horizons.
    """
    horizons, known = np.array(model.study.prediction.horizons), ~np.isnan(observed)
    cells = product(range(len(observed)), horizons)
    everyone = tuple(Ranking(landmark=index, horizon=horizon, cuts=np.empty(0)) for index, horizon in cells)
    log_powers = np.zeros(observed.shape)
    for _ in range(_MOST_ROUNDS):
        maps = [[np.stack([_RISKS, 1 - (1 - _RISKS) ** power]) for power in row] for row in np.exp(log_powers)]
        scaled = model.replace(calibration=Calibration.of(maps))
        question = PredictionSums(model=scaled, selection=selection, rankings=everyone)
        risks = np.reshape([part[0, 0] for part in question.split(ask(question), study)], observed.shape)
        expected = np.clip(1 - risks / patients[:, None], _RISKS[0], _RISKS[-1])
        # The hazard of the mean survival grows at most as fast as k, so this step never overshoots.
        steps = np.log(np.log(observed) / np.log(expected))
        if np.abs(steps[known]).max() < _CLOSE_ENOUGH:
            break
        log_powers += [np.interp(horizons, horizons[own], step[own]) for step, own in zip(steps, known, strict=True)]
    return scaled
