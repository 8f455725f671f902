"""Metrics from noisy score tables, with intervals that cover both the patients' chance and the noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import hypot, sqrt

import numpy as np
import torch
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.survival.metrics import calibration, decisions, discrimination
from surlon.survival.metrics.brier import grouped_brier, grouped_scaled_brier
from surlon.survival.metrics.intervals import Row, wilson, with_interval
from surlon.survival.metrics.life_table import (
    CENSORED,
    COMPETING,
    EVENT,
    aalen_johansen,
    is_known,
    kaplan_meier,
    outcomes_at,
)
from surlon.survival.metrics.results import (
    RISK_TIERS,
    CalibrationGroup,
    Decision,
    DecisionCurve,
    Evaluation,
    Metric,
    TierCurve,
)
from surlon.survival.metrics.scoring import Blanks

_REPLICATES = 200
_SLOTS = 17
_STANDS_OUT = 2
"""A count below this many standard deviations of its noise supports no estimate."""
_WIDEST_ERROR = 0.15
_RANKING: tuple[Metric, ...] = ("auc", "harrell_c", "uno_c", "antolini_c", "mean_auc")
_SHIFTS = {"": 0, " lower": -0.25, " higher": 0.25}
"""Where a threshold lies within its group is a guess. Its error allows for these parts of a group."""
_DROWNED = "no estimate: privacy noise dominates"


def repaired(noisy: Floats) -> Floats:
    """(…, groups, intervals, columns) the nearest counts that are not negative and keep each total over the groups.

    Cutting negative counts to zero would add patients to every empty cell, and pull any AUC towards one half.
    """
    ordered = -np.sort(-noisy, axis=-3)
    excess = ordered.cumsum(-3) - np.maximum(noisy.sum(-3, keepdims=True), 0)
    level = (excess / np.arange(1, noisy.shape[-3] + 1)[:, None, None]).max(-3, keepdims=True)
    counts = np.maximum(noisy - level, 0)
    counts[..., -1, EVENT:] = 0
    return counts


def spread_out(counts: Floats) -> Tensor:
    """Each long interval as many short ones, over which a group's patients leave at a steady rate.

    Censoring and events take turns. In one long interval no two events could be compared, and those are the close
    pairs: without them Harrell's C would be too high by several points.
    """
    exits = counts.sum(-1)
    stay = np.cumsum(exits[..., ::-1], axis=-1)[..., ::-1] - exits
    decay = ((stay + 0.5) / (stay + exits + 0.5))[..., None] ** np.linspace(0, 1, _SLOTS)
    shares = np.zeros((_SLOTS, counts.shape[-1]))
    shares[::2, CENSORED], shares[[0, -1], CENSORED], shares[1::2, EVENT:] = 1, 0.5, 1
    weights = decay[..., None] * shares
    table = counts[..., None, :] * weights / weights.sum(-2, keepdims=True)
    return torch.from_numpy(table.reshape(*counts.shape[:-2], -1, counts.shape[-1]))


def _last(position: int) -> int:
    """The short interval that ends at a horizon."""
    return _SLOTS * (position + 1) - 1


@dataclass(frozen=True)
class NoisyTables:
    landmark: float
    horizons: tuple[float, ...]
    noisy: Floats
    """(rankings, groups, horizons + 1, columns) with one ranking, or one for each horizon."""
    noise: float
    """The standard deviation in each cell."""
    risk: Floats
    """(horizons, groups) the predicted risk of each group's middle patient."""
    thresholds: tuple[float, ...]
    share_below: Callable[[Floats], Floats]
    """(n,) risks → (horizons, n) the share of the patients whose predicted risk is taken to be lower."""

    @property
    def _competing(self) -> bool:
        return self.noisy.shape[-1] > COMPETING

    @cached_property
    def _tables(self) -> Tensor:
        """The repaired tables, then a bootstrap that draws the patients and the noise again."""
        counts, random = repaired(self.noisy), np.random.default_rng(0)
        again = random.poisson(counts, (_REPLICATES, *counts.shape))
        return spread_out(np.concatenate([counts[None], repaired(random.normal(again, self.noise))]))

    def _count(self, cells: Floats) -> tuple[int, bool]:
        """A count over all groups, from (rankings, …) cells, and whether it stands out of its noise."""
        total, error = cells.sum() / len(cells), self.noise * sqrt(cells.size) / len(cells)
        return max(round(total), 0), total > max(_STANDS_OUT * error, 0.5)

    def _supported(self, position: int) -> bool:
        events, survivors = self.noisy[:, :, : position + 1, EVENT], self.noisy[:, :, position + 1 :]
        return self._count(events)[1] and self._count(survivors)[1]

    def evaluation(self) -> Evaluation:
        events = [self._count(self.noisy[:, :, : at + 1, EVENT])[0] for at in range(len(self.horizons))]
        by_horizon = dict(zip([*self.horizons, None], np.maximum.accumulate([*events, 0]).tolist(), strict=True))
        patients = max(self._count(self.noisy)[0], by_horizon[None])
        blanks = Blanks(self.landmark, patients, by_horizon, self._competing, self.thresholds)
        blank = blanks.without_values("a private study does not release it")
        supported = [at for at in range(len(self.horizons)) if self._supported(at)]
        drawn = {key: values.numpy() for key, values in torch.vmap(self._metrics, chunk_size=64)(self._tables).items()}
        rows = []
        for row in blank.estimates:
            at = len(self.horizons) - 1 if row.horizon is None else self.horizons.index(row.horizon)
            if row.horizon is None and supported:
                at = supported[-1]
            if (values := drawn.get(f"{row.metric} {at}")) is not None:
                row = self._estimate(row, values) if at in supported else row.replace(note=_DROWNED)
            reach = f"based only on the events up to horizon {self.horizons[at]:g}"
            rows.append(row.noting(reach) if row.value and not row.horizon else row)
        return Evaluation(
            estimates=tuple(rows),
            calibration=tuple(group for at in supported for group in self._calibration(at)),
            curves=tuple(self._curves(supported[-1])) if supported else (),
            decisions=tuple(self._decision(row, drawn, supported) for row in blank.decisions),
            decision_curves=tuple(map(self._decision_curve, supported)),
        )

    def _flagged(self, at: int, thresholds: Floats, shift: float = 0) -> Tensor:
        """(thresholds, groups) the share of each group that is flagged. The one that holds a threshold is divided."""
        groups = self.noisy.shape[1]
        place = groups * self.share_below(thresholds)[at, :, None] + shift
        return torch.from_numpy(np.arange(1, groups + 1) - place).clamp(0, 1)

    def _decision(self, row: Decision, drawn: dict[str, Floats], supported: list[int]) -> Decision:
        if (at := self.horizons.index(row.horizon)) not in supported:
            return row.replace(note=_DROWNED)
        below, groups = self.share_below(np.array([row.threshold]))[at, 0], self.noisy.shape[1]
        if min(below, 1 - below) * groups < 0.5 and row.metric != "net_benefit_treat_all":
            return row.without_value("the threshold lies far into the lowest or the highest risk group")
        name = f"{row.metric} {at} {row.threshold}"
        doubt = abs(drawn[f"{name} higher"][0] - drawn[f"{name} lower"][0]) / 2
        return self._estimate(row, drawn[name], doubt)

    def _decision_curve(self, at: int) -> DecisionCurve:
        table, flagged = self._tables[0, min(at, len(self.noisy) - 1)], self._flagged(at, decisions.CURVE_THRESHOLDS)
        return decisions.decision_curve(table, _last(at), flagged, self.landmark, self.horizons[at])

    def _metrics(self, rankings: Tensor) -> dict[str, Tensor]:
        tables = [rankings[min(at, len(rankings) - 1)] for at in range(len(self.horizons))]
        lasts, found = [_last(at) for at in range(len(self.horizons))], dict[str, Tensor]()
        for at, (table, last, risk) in enumerate(zip(tables, lasts, torch.from_numpy(self.risk), strict=True)):
            observed = calibration.observed_risk(table, last)
            metrics: dict[Metric, Tensor] = {
                "auc": discrimination.cumulative_dynamic_auc(outcomes_at(table, last)),
                "harrell_c": discrimination.harrell_c(table, last),
                "uno_c": discrimination.uno_c(table, last),
                "antolini_c": discrimination.antolini_c(tables[: at + 1], lasts[: at + 1]),
                "brier": grouped_brier(table, last, risk),
                "reference_brier": observed * (1 - observed),
                "scaled_brier": grouped_scaled_brier(table, last, risk),
                "observed_risk": observed,
                "observed_over_expected": calibration.observed_over_expected(table, last, risk),
            }
            if self._competing:
                metrics["observed_competing_risk"] = calibration.observed_risk(table, last, COMPETING)
            found |= {f"{metric} {at}": value for metric, value in metrics.items()}
            for threshold, (name, shift) in product(self.thresholds, _SHIFTS.items()):
                two = decisions.sides(table, self._flagged(at, np.array([threshold]), shift)[0])
                decided = decisions.decision_metrics(two, last, threshold)
                found |= {f"{metric} {at} {threshold}{name}": value for metric, value in decided.items()}
        return found

    def _estimate(self, row: Row, values: Floats, doubt: float = 0) -> Row:
        value, again = float(values[0]), values[1:][np.isfinite(values[1:])]
        if not np.isfinite(value) or not value or len(again) < 0.9 * _REPLICATES:
            return row.replace(note=_DROWNED)
        groups = self.noisy.shape[1]
        # Ties within g groups take about 1.5 / g² of a ranking's lead over chance.
        ties = 1.5 * (value - 0.5) / groups**2 if row.metric in _RANKING else 0
        error = hypot(again.std(), abs(again.mean() - value) + abs(ties), doubt)
        if error > (2 * value if row.metric == "observed_over_expected" else 1) * _WIDEST_ERROR:
            return row.replace(note=_DROWNED)
        note = f"based on counts with privacy noise, in {groups} risk groups"
        return with_interval(row.replace(value=value, standard_error=error, support=_REPLICATES, note=note))

    def _tiers(self, at: int) -> tuple[Tensor, Tensor]:
        """(replicates, tiers, intervals, columns), and the matrix that joins the groups into tiers."""
        groups = self.noisy.shape[1]
        join = (((torch.arange(groups) + 0.5) * len(RISK_TIERS) / groups).long() == torch.arange(3)[:, None]).double()
        return torch.einsum("tg,rgie->rtie", join, self._tables[:, min(at, len(self.noisy) - 1)]), join

    def _calibration(self, at: int) -> Iterator[CalibrationGroup]:
        tiers, join = self._tiers(at)
        observed = aalen_johansen(tiers)[..., _last(at)]
        predicted = join @ torch.from_numpy(self.risk[at]) / join.sum(1)
        for tier, table in enumerate(tiers[0]):
            value, error, patients = (
                observed[0, tier].item(),
                observed[1:, tier].std().item(),
                round(table.sum().item()),
            )
            if patients and is_known(table)[_last(at)] and error < _WIDEST_ERROR:
                # At 0 or 1, Wilson's interval would forget the noise.
                lower, upper = wilson(float(np.clip(value, error, 1 - error)), error, patients)
                yield CalibrationGroup(
                    landmark=self.landmark,
                    horizon=self.horizons[at],
                    patients=patients,
                    predicted=predicted[tier].item(),
                    observed=value,
                    standard_error=error,
                    lower=min(lower, value),
                    upper=max(upper, value),
                )

    def _curves(self, last: int) -> Iterator[TierCurve]:
        for tier, table in enumerate(self._tiers(last)[0][0]):
            known = int(is_known(table)[_last(0) : _last(last) + 1 : _SLOTS].sum())
            incidence = 0, *aalen_johansen(table)[_last(0) :: _SLOTS][:known].tolist()
            if patients := round(table.sum().item()):
                yield TierCurve(
                    landmark=self.landmark,
                    tier=tier,
                    patients=patients,
                    elapsed=(0, *self.horizons[:known]),
                    survival=(1, *kaplan_meier(table)[_last(0) :: _SLOTS][:known].tolist()),
                    incidence=incidence if self._competing else (),
                )
