"""The design matrix of the linear score: the columns of the model's feature groups, side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.blocks import slices
from surlon.core.errors import UserError
from surlon.data.cohort.records import Records
from surlon.features.group import Column, FeatureGroup
from surlon.features.scaling import Scaling, public_scaling
from surlon.features.workspace import Workspace
from surlon.study.kinds import DAMPED_TABLE, SPLINES, SUMMARIES, TABLE, part
from surlon.study.schema import Study


def feature_groups(study: Study) -> list[type[FeatureGroup]]:
    """Those of the study's linear score. The table's columns are always among them, and come first."""
    if not study.model.linear_path:
        return []
    named = [group for group in map(part, study.kind.features) if study.scan_channels or not group.reads_scans]
    groups = [group for each in named for group in each.for_study(study)]
    tables = [group for group in groups if issubclass(group, part(TABLE))]
    derived = [part(SUMMARIES)] * study.summarises + [part(SPLINES)] * bool(study.model.splines)
    return (tables or [part(DAMPED_TABLE)]) + derived + [group for group in groups if group not in tables]


@dataclass(frozen=True, eq=False)
class Design:
    study: Study
    scaling: Scaling

    @classmethod
    def blank(cls, study: Study) -> "Design":
        """Before anything has been asked of the data."""
        return cls(study, public_scaling(study)).unstandardised()

    def unstandardised(self) -> "Design":
        return Design(self.study, self.scaling.unstandardised(len(self.columns)))

    @cached_property
    def groups(self) -> list[FeatureGroup]:
        return [group(self.study, self.scaling) for group in feature_groups(self.study)]

    @cached_property
    def columns(self) -> list[Column]:
        return [column for group in self.groups for column in group.columns()]

    def of_columns(self, field: str) -> NDArray[Any]:
        """One field of every `Column`."""
        return np.array([getattr(column, field) for column in self.columns])

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each group's columns lie, by its name."""
        ends = np.cumsum([0, *(len(group.columns()) for group in self.groups)]).tolist()
        return {group.name: slice(*ends[at : at + 2]) for at, group in enumerate(self.groups)}

    @cached_property
    def scan_columns(self) -> NDArray[np.bool_]:
        """(features,) those of the groups that read scans."""
        return np.array([group.reads_scans for group in self.groups for _ in group.columns()], bool)

    @cached_property
    def centred_columns(self) -> NDArray[np.bool_]:
        """(features,) those of the groups that centre themselves."""
        return np.array([group.centres_itself for group in self.groups for _ in group.columns()], bool)

    def compact(self, records: Records) -> tuple["Design", NDArray[np.int64]]:
        """Without the table's changes and slopes if they are 0 for all of `records`; and the columns that remain.

        With one visit a patient, they would be two thirds of the matrix.
        """
        scaling, every = self.scaling, np.arange(len(self.scaling.feature_mean))
        changes = slice(scaling.table_gain.shape[1], scaling.table_gain.size)
        vary = records.has_repeat_visits and scaling.table_gain[1:].any()
        if vary or not len(every[changes]) or scaling.feature_mean[changes].any():
            return self, every
        kept = np.delete(every, changes)
        mean, gain = scaling.feature_mean[kept], scaling.feature_gain[kept]
        levels = scaling.replace(table_gain=scaling.table_gain[:1], feature_mean=mean, feature_gain=gain)
        return Design(self.study, levels), kept

    def matrix(
        self,
        records: Records,
        visits: NDArray[np.int64],
        encode: Callable[[FeatureGroup], Any] | None = None,
        missing: float = 0,
    ) -> Floats:
        """(len(visits), features) standardised, as known at each of `visits`. `encode` may supply kept encodings."""
        features, start = np.empty((len(visits), len(self.scaling.feature_mean))), 0
        if effects := self.scaling.scanner_effects:
            shifts, unit = np.nan_to_num(effects.at(self.study, records, visits)), np.zeros(features.shape[1])
            unit[self.scan_columns] = effects.unit
        for group in self.groups if features.size else ():
            encoded = encode(group) if encode else group.encode(records)
            for rows in slices(len(visits), group.rows_in_a_block):
                block = group.values(records, encoded, visits[rows])
                span = slice(start, start + block.shape[1])
                own = np.subtract(block, self.scaling.feature_mean[span], out=features[rows, span])
                own *= self.scaling.feature_gain[span]
                if effects:
                    own -= np.outer(shifts[rows], unit[span])
                np.copyto(own, missing, where=np.isnan(own))
            start = span.stop
        if features.size and start != features.shape[1]:
            raise UserError(
                f"The feature groups of '{self.study.model.kind}' give {start} columns, and the model has "
                f"{features.shape[1]}. Install the release of its package that trained the model."
            )
        return features

    def of_rows(self, site: Workspace, missing: float = 0) -> Floats:
        """`matrix` for each of the site's rows, less its scanners' effects."""
        latest = site.rows.latest_visit + (site.seen.offsets - site.records.offsets)[site.rows.patient]
        pooled = self.scaling.harmonisation
        features = self.matrix(site.seen, latest, lambda group: group.encoded_at(site), np.nan if pooled else missing)
        if pooled:
            for scanner, effect in pooled.effects(site, features[:, self.scan_columns]):
                features[np.ix_(scanner.rows, self.scan_columns)] -= effect
            np.copyto(features, missing, where=np.isnan(features))
        return features


@dataclass(frozen=True, eq=False)
class RowFeatures:
    """A site's design matrix in float64, less the columns that `Design.compact` drops."""

    values: Tensor
    """(rows, kept)"""
    kept: Tensor
    width: int

    def scores(self, weights: Tensor) -> Tensor:
        """(rows, …) from weights shaped (…, features)."""
        return torch.inner(self.values, weights[..., self.kept])

    def widened(self, values: Tensor) -> Tensor:
        """(…, features) from (…, kept)."""
        if len(self.kept) == self.width:
            return values
        return values.new_zeros(*values.shape[:-1], self.width).index_copy_(-1, self.kept, values)

    def sums(self, factors: Tensor) -> Tensor:
        """(…, features) Σ factor·x, from factors shaped (…, rows)."""
        return self.widened(factors @ self.values)

    def take(self, rows: NDArray[np.int64]) -> Tensor:
        """(len(rows), features)"""
        return self.widened(self.values[rows])


def row_features(site: Workspace, scalings: Sequence[Scaling]) -> list[RowFeatures]:
    """Under each of `scalings`. They are kept for the next question."""

    def build(scaling: Scaling) -> RowFeatures:
        design, kept = Design(site.study, scaling).compact(site.seen)
        values, columns = (torch.from_numpy(each).to(site.device) for each in (design.of_rows(site), kept))
        return RowFeatures(values, columns, len(scaling.feature_mean))

    return site.keep("features", tuple(each.contents() for each in scalings), lambda: list(map(build, scalings)))
