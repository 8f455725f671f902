"""The features of the linear score: every view of the table's columns and of each patch's summaries."""

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.features.components import component_groups, component_scores
from surlon.features.history import VIEWS, view_count, views
from surlon.features.patches import Detail, Patching
from surlon.features.scaling import Scaling
from surlon.features.table import column_names, table_views
from surlon.models.kinds import kind_of
from surlon.study.schema import Study

_ROWS_IN_A_BLOCK = 2**14


def feature_groups(study: Study, detail: Detail = None) -> list[str]:
    """For each feature, the group that shares its prior: a view of the table, or of one band of one channel."""
    if not study.model.linear_path:
        return []
    patching, names = Patching.of(study), VIEWS[: view_count(study)]
    bands = [f"channel {channel + 1} {band}" for channel in range(patching.channels) for band in patching.bands(detail)]
    table = [f"table {view}" for view in names for _ in column_names(study)]
    if study.scan_channels and kind_of(study).components:
        return table + component_groups(study)
    return table + [f"{band} {view}" for view in names for _ in range(patching.patches) for band in bands]


def feature_patches(study: Study, detail: Detail = None) -> NDArray[np.int64]:
    """For each feature, the patch that it describes, or −1."""
    patching, patches = Patching.of(study), np.full(len(feature_groups(study, detail)), -1)
    if study.scan_channels and not kind_of(study).components:
        of_a_view = np.repeat(np.arange(patching.patches), patching.channels * len(patching.bands(detail)))
        patches[view_count(study) * len(column_names(study)) :] = np.tile(of_a_view, view_count(study))
    return patches


def view_columns(study: Study, scaling: Scaling, view: str) -> slice:
    """The features that hold one view of the patches' summaries."""
    summaries = (len(scaling.feature_gain) - scaling.table_gain.size) // view_count(study)
    start = scaling.table_gain.size + VIEWS.index(view) * summaries
    return slice(start, start + summaries)


def linear_features(
    study: Study, scaling: Scaling, records: Records, summaries: NDArray[np.floating], visits: NDArray[np.int64]
) -> NDArray[np.float64]:
    """(len(visits), features) as known at each of `visits`, given every visit's `scan_summaries`."""
    features = np.empty((len(visits), len(scaling.feature_mean)))
    if not features.size:
        return features
    table = scaling.standardise_table(table_views(study, records, visits)).reshape(len(visits), -1)
    features[:, : table.shape[1]] = np.arcsinh(table) if kind_of(study).damps_outliers else table
    scans = features[:, table.shape[1] :]
    if scaling.components is not None:
        scans[:] = component_scores(study, scaling, records, visits)
    elif study.scan_channels:
        gain = Patching.of(study).each_summary(scaling.scan_gain[0], scaling.detail)
        if scaling.drift is not None:
            # Otherwise a short history would pass for a slow change, and a single scan for none at all.
            summaries = summaries - records.visit_time[:, None] * scaling.drift
        for start in range(0, len(visits), _ROWS_IN_A_BLOCK):
            rows = slice(start, start + _ROWS_IN_A_BLOCK)
            block = views(study, records, summaries, records.scan_index[:, None] >= 0, visits[rows]) * gain
            scans[rows] = block.reshape(len(block), -1)
    features -= scaling.feature_mean
    features *= scaling.feature_gain
    scans[np.isnan(scans[:, :1]).any(axis=1)] = 0
    return features
