"""The design matrix of the linear score: the columns of the model's feature groups, side by side."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.errors import UserError
from surlon.data.cohort.records import Records
from surlon.features.group import Column, FeatureGroup, Floats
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
            for rows in _blocks(len(visits), group.rows_in_a_block):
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


def _blocks(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def row_features(site: Workspace, scalings: Sequence[Scaling]) -> list[Tensor]:
    """(rows, features) under each of `scalings`, in float64. They are kept for the next question."""

    def build() -> list[Tensor]:
        return [torch.from_numpy(Design(site.study, each).of_rows(site)).to(site.device) for each in scalings]

    return site.keep("features", tuple(each.contents() for each in scalings), build)
