"""How much tissue each part of the brain has, and how fast each part shrinks or grows."""

from collections.abc import Hashable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.design import Design
from surlon.features.group import Column, FeatureGroup
from surlon.features.history import first_and_latest_scans, time_scale
from surlon.features.patches import Patching, in_blocks, read_scans
from surlon.features.question import Ask
from surlon.features.scaling import Scaling, gain_of
from surlon.study.scans import CHANGE, MORPHOMETRY_CHANNELS

_UNIT = 50
"""Brings a density's or a rate's spread between patients near 1, where private normalisation starts."""
_SHORTEST_SPAN = 0.25
"""As a share of the first landmark after 0. A rate over less would be mostly noise."""
_CLEARLY = 0.5
"""A patch's mean rate, in units of the spread between patients."""
_LEAST_TISSUE = 0.05
"""A patch that only grazes the template's brain measures the registration, and is left out."""


class _Scale(NamedTuple):
    name: str
    weights: Floats
    """(parts, patches) each part's mean over its patches."""
    fineness: float


class Morphometry(FeatureGroup):
    """Each measure is taken over the whole brain, over regions of 2 × 2 × 2 patches, and over each patch."""

    name = "morphometry"
    reads_scans = True
    rows_in_a_block = 2**12

    @cached_property
    def patching(self) -> Patching:
        return Patching.of(self.study)

    @cached_property
    def _scales(self) -> tuple[_Scale, ...]:
        corners = np.indices(self.patching.grid).reshape(3, -1).T // 2
        region = np.unique(corners, axis=0, return_inverse=True)[1].ravel()
        members = np.equal.outer(np.unique(region), region)
        return (
            _Scale("brain", np.full((1, len(region)), 1 / len(region)), 0),
            _Scale("region", members / members.sum(1, keepdims=True), 1),
            _Scale("patch", np.eye(len(region)), 3),
        )

    @cached_property
    def _levels(self) -> list[int]:
        """The channels whose latest value counts."""
        return [channel for channel in range(self.patching.channels) if channel != CHANGE]

    @cached_property
    def _rates(self) -> list[int]:
        """Those whose rate counts. The log Jacobian is a change in itself, so every model has its rate."""
        if self.study.data.visit_time is None or not self.study.prediction.starts[-1]:
            return []
        return list(range(self.patching.channels)) if self.study.model.changes else [CHANGE]

    def columns(self) -> list[Column]:
        names = [
            *MORPHOMETRY_CHANNELS,
            *(f"contrast {number + 2}" for number in range(len(self.study.data.images) - 1)),
        ]
        measures = [(f"{names[at]} level", 0.5 * bool(at), self._guesses[:, at]) for at in self._levels]
        measures += [(f"{names[at]} rate", 0 if at == CHANGE else 4, 0 * self._guesses[:, at]) for at in self._rates]
        return [
            Column(
                f"{scale.name} {part + 1} {measure}",
                f"{measure} by {scale.name}",
                patch=part if scale.name == "patch" else -1,
                shares_spread=measure.endswith("rate"),
                fineness=scale.fineness + fineness * bool(scale.fineness or fineness > 1),
                centre=centre,
            )
            for measure, fineness, guess in measures
            for scale in self._scales
            for part, centre in enumerate((scale.weights @ guess).tolist())
        ]

    @cached_property
    def _guesses(self) -> Floats:
        """(patches, channels) the template's own measures, which are public."""
        return _template_means(self.patching)

    def encode(self, records: Records) -> Floats:
        means = np.zeros((len(records.visit_time), self.patching.patches, self.patching.channels))
        for visits in in_blocks(self.study, np.flatnonzero(records.scan_index >= 0)):
            means[visits] = _patch_means(self.patching, read_scans(records, visits))
        return means * self._guesses.any(axis=1, keepdims=True)

    @property
    def encoding_key(self) -> Hashable:
        return None

    def values(self, records: Records, encoded: Floats, visits: NDArray[np.int64]) -> Floats:
        latest = first_and_latest_scans(records)[1][visits]
        levels = np.where(latest[:, None, None] >= 0, encoded[latest][..., self._levels], np.nan)
        rates = self._fitted_rates(records, encoded[..., self._rates], visits)
        return self._at_every_scale(np.concatenate([levels, rates], axis=2))

    def _at_every_scale(self, means: Floats) -> Floats:
        """(rows, patches, measures) → (rows, columns)"""
        by_measure = means.swapaxes(1, 2)
        coarse = by_measure @ np.vstack([scale.weights for scale in self._scales[:-1]]).T
        return np.concatenate([coarse, by_measure], axis=2).reshape(len(means), -1)

    def _fitted_rates(self, records: Records, encoded: Floats, visits: NDArray[np.int64]) -> Floats:
        """The least-squares slope over the scans up to each of `visits`. NaN if they are too close together."""
        start = records.offsets[records.owner[visits], None]
        history = start + np.arange((visits[:, None] - start).max() + 1)
        history, counts = np.minimum(history, visits[:, None]), history <= visits[:, None]
        counts &= records.scan_index[history] >= 0
        time = records.visit_time[history] / time_scale(self.study)
        time = counts * (time - (counts * time).sum(1, keepdims=True) / np.maximum(counts.sum(1, keepdims=True), 1))
        spread = (time**2).sum(1, keepdims=True)
        rates = np.zeros((len(visits), *encoded.shape[1:]))
        for weight, visit in zip((time * gain_of(spread, 0)).T, history.T, strict=True):
            rates += weight[:, None, None] * encoded[visit]
        first_landmark = min(filter(None, self.study.prediction.starts), default=np.inf)
        is_long = np.ptp(time, axis=1) * time_scale(self.study) >= _SHORTEST_SPAN * first_landmark
        return np.where(is_long[:, None, None], rates, np.nan)

    def slope_components(self, ask: Ask, selection: Selection) -> Floats:
        """Where the average patient's brain shrinks, and where it grows: the fastest go furthest along the same way."""
        if not self._rates:
            return super().slope_components(ask, selection)
        usual = (self.scaling.feature_mean * self.scaling.feature_gain)[self._span]
        usual = usual * [column.block == "volume change rate by patch" for column in self.columns()]
        patterns = np.stack([usual * (sign * usual >= _CLEARLY) for sign in (-1, 1)])
        return (patterns * gain_of(np.linalg.norm(patterns, axis=1, keepdims=True), 0))[None][: int(patterns.any())]

    @cached_property
    def _parts(self) -> int:
        return sum(len(scale.weights) for scale in self._scales)

    @cached_property
    def _span(self) -> slice:
        return Design(self.study, self.scaling).spans[self.name]

    def weights_by_patch(self, weights: Floats) -> Floats:
        """Weights on the patches' columns alone that move the score as `weights` do."""
        gain, folded = self.scaling.feature_gain[self._span], np.zeros((len(weights) // self._parts, self._parts))
        parts = np.vstack([scale.weights for scale in self._scales])
        folded[:, -self.patching.patches :] = (weights * gain).reshape(folded.shape) @ parts
        return folded.ravel() * gain_of(gain, 0)

    def _by_patch(self, by_column: Floats) -> tuple[Floats, Floats]:
        """(patches, channels) the levels and the rates among some values of the columns. 0 where there is none."""
        levels, rates = np.zeros((2, self.patching.patches, self.patching.channels))
        patches = by_column.reshape(-1, self._parts)[:, -self.patching.patches :].T / _UNIT
        levels[:, self._levels], rates[:, self._rates] = np.split(patches, [len(self._levels)], axis=1)
        return levels, rates

    def with_moments(self, centre: Floats, gain: Floats) -> tuple[Scaling, Floats, Floats]:
        """A network's scans are centred on the patches' means too."""
        return self.scaling.replace(scan_mean=self.patching.spread(self._by_patch(centre)[0])), centre, gain

    def typical_scans(self, scans: NDArray[np.float32], times: Floats, mean: Floats) -> NDArray[np.float32]:
        levels, rates = map(self.patching.spread, self._by_patch(np.nan_to_num(mean)))
        since = np.where(np.arange(len(levels))[:, None] == CHANGE, times - times[0], times - times[-1]).T
        return (levels + rates * since[..., None, None, None] / time_scale(self.study)).astype(np.float32)

    def usual_course(self, scans: NDArray[np.float32], elapsed: Floats) -> NDArray[np.float32]:
        rates = self.patching.spread(self._by_patch(self.scaling.feature_mean[self._span])[1])
        return (scans + np.multiply.outer(elapsed / time_scale(self.study), rates)).astype(np.float32)


def _patch_means(patching: Patching, scans: torch.Tensor) -> Floats:
    """(scans, patches, channels)"""
    return _UNIT * patching.cut(scans).mean(3, dtype=torch.float64).numpy()


@cache
def _template_means(patching: Patching) -> Floats:
    from surlon.data.scans.morphometry.measuring import template_channels  # Slow to import, and only heads need it.

    means = _patch_means(patching, torch.from_numpy(template_channels(patching.channels, patching.size))[None])[0]
    return means * (means[:, :CHANGE].sum(1, keepdims=True) >= _LEAST_TISSUE * _UNIT)
