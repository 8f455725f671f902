"""A scan's descriptors, with their changes and slopes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.data.scans.descriptors import descriptor_count, encoder_width, picture_statistics
from surlon.features.group import Column, FeatureGroup
from surlon.features.history import view_fineness, views
from surlon.study.schema import Study

_ENCODER_PART = 64
_FINER, _NEXT_PART = 0.2, 0.1


def descriptor_groups(study: Study) -> tuple[type[FeatureGroup], ...]:
    return (Descriptors,) if descriptor_count(study.scans) else ()


class Descriptors(FeatureGroup):
    """Its columns are those of `Records.descriptors`, once for each view."""

    name = "descriptors"
    reads_scans = True
    rows_in_a_block = 2**12

    def columns(self) -> list[Column]:
        contrasts = len(self.study.data.images)
        prefixes = [f"image {number + 1} " * (contrasts > 1) for number in range(contrasts)]
        return [
            Column(f"{prefix}{each.name} {view}", f"{prefix}{each.block} {view}", fineness=fineness + each.fineness)
            for view, fineness in view_fineness(self.study).items()
            for prefix in prefixes
            for each in self._of_one_scan()
        ]

    def _of_one_scan(self) -> list[Column]:
        """The statistics are one block, and the encoder's features another. A privacy budget buys them in parts."""
        statistics, features = picture_statistics(self.study.scans), range(encoder_width(self.study.scans))
        columns = [Column(each.name, "colour and texture") for each in statistics]
        columns += [Column(f"encoder feature {at + 1}", "encoder") for at in features]
        if not self.study.is_private:
            return columns
        parts = [("basic statistics", 0.0) if each.is_basic else (each.family, _FINER) for each in statistics]
        for part in (at // _ENCODER_PART for at in features):
            # Without statistics, the first part is all that is sure to be paid for.
            parts.append((f"encoder part {part + 1}", _FINER * 2 * bool(part or statistics) + part * _NEXT_PART))
        return [
            column._replace(block=block, fineness=fineness)
            for column, (block, fineness) in zip(columns, parts, strict=True)
        ]

    def values(self, records: Records, encoded: Any, visits: NDArray[np.int64]) -> Floats:
        scanned = records.scan_index[:, None] >= 0
        return (views(self.study, records, encoded, scanned, visits) * self.scaling.scan_views).reshape(len(visits), -1)

    def encode(self, records: Records) -> NDArray[np.float32]:
        count, scanned = len(self.study.data.images) * descriptor_count(self.study.scans), records.scan_index >= 0
        by_visit = np.zeros((len(scanned), count), np.float32)
        if scanned.any():
            assert records.descriptors is not None
            by_visit[scanned] = records.descriptors[records.scan_index[scanned]]
        return by_visit

    @property
    def encoding_key(self) -> None:
        return None
