"""Each patch's mean, gradients, roughness and fine pattern, with their changes and slopes."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.lockstep import map_together
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.cells import NullModel
from surlon.features.design import Design
from surlon.features.group import Column, FeatureGroup
from surlon.features.groups.screening import ScoreTestSums, screen_patterns
from surlon.features.groups.slope_components import SlopeCounts, SlopeCovariances, steady_patterns
from surlon.features.history import VIEWS, time_scale, view_count, view_fineness, views
from surlon.features.moments import FeatureSums
from surlon.features.patches import Patching, Pattern, scan_summaries
from surlon.features.question import Ask
from surlon.features.rounding import rounded_mean
from surlon.features.scaling import Scaling, Statistics, gain_of
from surlon.study.scans import COLOUR_CHANNELS

_TEXTURE_FINENESS = 1.5
"""A patch's mean and its change come before its texture."""
_COLOUR_FINENESS = 2
"""Where a picture is light comes before where it has a colour."""


class PatchSummaries(FeatureGroup):
    """Its statistics are `pattern`, and `drift`: how far the average patient's summaries move in a unit of time."""

    name = "patches"
    questions = (ScoreTestSums, SlopeCounts, SlopeCovariances)
    reads_scans = True
    rows_in_a_block = 2**14

    @cached_property
    def patching(self) -> Patching:
        return Patching.of(self.study)

    @property
    def pattern(self) -> Pattern:
        return self.statistics.get("pattern")

    @cached_property
    def unit(self) -> Floats:
        """(summaries,) turns each into units of its channel's spread."""
        return self.patching.each_summary(self.scaling.scan_gain[0], self.pattern)

    def columns(self) -> list[Column]:
        corners = self.scaling.scan_mean.reshape(self.patching.channels, -1)[:, 0]
        middle = (corners * self.scaling.scan_gain[0]).tolist()
        return [
            Column(
                f"patch {patch + 1} channel {channel + 1} {band} {view}",
                f"channel {channel + 1} {band.split()[0]} {view}",
                patch,
                shares_spread=True,
                fineness=fineness + _TEXTURE_FINENESS * (band != "mean"),
                centre=middle[channel] * ((band, view) == ("mean", "level")),
            )
            for view, fineness in view_fineness(self.study).items()
            for patch in range(self.patching.patches)
            for channel in range(self.patching.channels)
            for band in self.patching.bands(self.pattern)
        ]

    def encode(self, records: Records) -> NDArray[np.float32]:
        return scan_summaries(self.study, records, self.pattern)

    @property
    def encoding_key(self) -> Hashable:
        return None if self.pattern is None else self.pattern.tobytes()

    def values(self, records: Records, encoded: NDArray[np.float32], visits: NDArray[np.int64]) -> Floats:
        scanned = records.scan_index[:, None] >= 0
        summaries = views(self.study, records, encoded, scanned, visits)
        if "drift" in self.statistics:
            # Otherwise a short history would pass for a slow change, and a single scan for none at all.
            summaries -= (
                views(self.study, records, records.visit_time[:, None], scanned, visits) * self.statistics["drift"]
            )
        summaries *= self.unit * self.scaling.scan_views
        return summaries.reshape(len(visits), -1)

    def screen(self, ask: Ask, null: NullModel) -> Statistics:
        """An inner fold keeps the column that all training patients gave, even if it finds nothing to put there."""
        pattern = screen_patterns(ask, self.study, self.scaling, null)
        return {"pattern": pattern} if pattern.any() or self.pattern is not None else {}

    def fit(self, ask: Ask, selection: Selection) -> Statistics:
        """The drift at which the mean change is zero. That mean is linear in the drift, so two values are enough."""
        if not self.study.model.changes:
            return {}
        if not self.scaling.scan_views.all():
            return {"drift": np.zeros(1)}

        def changes(drift: float) -> list[Floats]:
            scaling = self.scaling.with_statistics(self.name, {"drift": np.full(1, drift)})
            squared = np.zeros(len(scaling.feature_mean))
            self._view(squared, "change")[:] = not drift
            question = FeatureSums(selection=selection, scaling=scaling, squared=squared)
            return [self._view(sums, "change") for sums in ask(question)]

        (seen, change, squares), with_drift = map_together(changes, (0, 1))
        elapsed = change - with_drift[1]
        in_a_history = self.unit * time_scale(self.study)
        gain = in_a_history * gain_of(np.sqrt(squares / np.maximum(seen, 1)), 1e-9)
        # Unlike a centre, the drift changes predictions, so each summary's is rounded as if it were the only one.
        rows = elapsed * gain_of(in_a_history, 0)
        return {"drift": rounded_mean(self.study, change * gain_of(elapsed, 1e-9), gain, rows, statistics=1)}

    def slope_components(self, ask: Ask, selection: Selection) -> Floats:
        if not (self.study.model.changes and self.scaling.scan_views.all()):
            return super().slope_components(ask, selection)
        unit = self.unit * self._view(self.scaling.feature_gain, "change")
        patterns = steady_patterns(ask, self.study, selection, unit, self.statistics["drift"])
        return np.stack([np.kron(row, patterns) for row in np.eye(len(VIEWS))[1:]], axis=1)

    def with_moments(self, centre: Floats, gain: Floats) -> tuple[Scaling, Floats, Floats]:
        """A network's scans are centred on the patches' means too."""
        patching = self.patching
        levels = centre[: len(self.unit)].reshape(*patching.grid, patching.channels, -1)
        means = levels[..., 0] / self.scaling.scan_gain[0]
        pixels = np.ix_(*(np.arange(side) // each for side, each in zip(patching.size, patching.patch, strict=True)))
        scan_mean = np.ascontiguousarray(np.moveaxis(means[pixels], -1, 0), np.float32)
        return self.scaling.replace(scan_mean=scan_mean), centre, gain

    def typical_scans(self, scans: NDArray[np.float32], times: Floats, mean: Floats) -> NDArray[np.float32]:
        # A flat patch has no roughness to stretch to the usual size, so it gets a trace of some.
        trace = np.random.default_rng(0).normal(0, 1e-3, scans.shape[1:]).T * gain_of(self.scaling.scan_gain[0], 0)
        scans = (scans + trace.T).astype(np.float32)
        level = mean[: len(self.unit)] * np.where(self.unit > 0, gain_of(self.unit, 0), np.nan)
        usual = level + np.outer(times, self.statistics.get("drift", 0))
        return self._with_summaries(scans, np.where(np.isnan(level), self._summaries(scans), usual))

    def usual_course(self, scans: NDArray[np.float32], elapsed: Floats) -> NDArray[np.float32]:
        if "drift" not in self.statistics:
            return scans
        return self._with_summaries(scans, self._summaries(scans) + np.outer(elapsed, self.statistics["drift"]))

    def _view(self, by_feature: Floats, view: str) -> Floats:
        own = by_feature[Design(self.study, self.scaling).spans[self.name]]
        return own.reshape(view_count(self.study), -1)[VIEWS.index(view)]

    def _summaries(self, scans: NDArray[np.float32]) -> Floats:
        return self.patching.summarise(torch.tensor(scans), self.pattern).numpy()

    def _with_summaries(self, scans: NDArray[np.float32], summaries: Floats) -> NDArray[np.float32]:
        return self.patching.with_summaries(torch.tensor(scans), torch.from_numpy(summaries), self.pattern).numpy()


class RelativePatches(PatchSummaries):
    """A picture's patches, with each one's mean and roughness taken against those of the whole picture.

    The descriptors hold what is the same everywhere. Repeated in every patch, it would outweigh them.
    """

    def columns(self) -> list[Column]:
        bands, channels = len(self.patching.bands(self.pattern)), len(COLOUR_CHANNELS)
        return [
            column._replace(centre=0, fineness=column.fineness + _COLOUR_FINENESS * bool(at // bands % channels))
            for at, column in enumerate(super().columns())
        ]

    def values(self, records: Records, encoded: NDArray[np.float32], visits: NDArray[np.int64]) -> Floats:
        return super().values(records, encoded - self._overall(encoded), visits)

    def with_moments(self, centre: Floats, gain: Floats) -> tuple[Scaling, Floats, Floats]:
        scaling = super().with_moments(centre, gain)[0]
        return scaling.replace(scan_mean=scaling.scan_mean + self.scaling.scan_mean), centre, gain

    def _overall(self, summaries: NDArray[Any]) -> NDArray[Any]:
        """Shaped like `summaries`: their mean over all patches, and 0 for gradients and patterns."""
        patching = self.patching
        shared = np.tile(np.isin(patching.bands(self.pattern), ("mean", "roughness")), patching.channels)
        mean = summaries.reshape(len(summaries), patching.patches, len(shared)).mean(axis=1, dtype=np.float64)
        return np.tile((mean * shared).astype(summaries.dtype), patching.patches)

    def _summaries(self, scans: NDArray[np.float32]) -> Floats:
        return (summaries := super()._summaries(scans)) - self._overall(summaries)

    def _with_summaries(self, scans: NDArray[np.float32], summaries: Floats) -> NDArray[np.float32]:
        return super()._with_summaries(scans, summaries + self._overall(super()._summaries(scans)))
