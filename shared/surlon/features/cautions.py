"""What a reader of a prediction should know about its inputs."""

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.blocks import by_patient
from surlon.data.cohort.records import Records
from surlon.features.history import first_and_latest_scans
from surlon.features.levels import Levels, at_levels
from surlon.features.patches import in_blocks, read_scans
from surlon.features.scaling import Scaling
from surlon.features.table import measured, table_levels
from surlon.study.schema import Study

_UNUSUAL_VALUE = 6
_UNUSUAL_SCAN = 3


def cautions(
    study: Study, scaling: Scaling, rare: Levels, records: Records, at: NDArray[np.float64]
) -> NDArray[np.object_]:
    """(n,) "ok", or which inputs were imputed, stale, out of range, rare or not harmonised, in the visits used."""
    last, numeric = records.offsets[1:] - 1, study.data.numeric
    observed = measured(records)
    seen = by_patient(np.logical_or, observed, records.offsets[:-1])
    standardised = scaling.standardise_table(table_levels(study, records, last)[:, None])[:, 0, : len(numeric)]

    flags = {("imputed", name): ~seen[:, column] for column, name in enumerate(study.data.inputs)}
    flags |= {("out of range", name): abs(z) > _UNUSUAL_VALUE for name, z in zip(numeric, standardised.T, strict=True)}
    flags |= {("rare level", name): has for name, has in at_levels(study, records, rare).items()}
    oldest = at - study.prediction.horizons[0]
    if study.data.visit_time:
        flags["stale", "last visit"] = records.visit_time[last] < oldest
    if study.scan_channels:
        scan = first_and_latest_scans(records)[1][last]
        flags["imputed", "scan"] = scan < 0
        flags["stale", "scan"] = (scan >= 0) & (scan < last) & (records.visit_time[scan] < oldest)
        flags["out of range", "scan"] = np.isin(scan, _unusual_scans(study, scaling, records, scan[scan >= 0]))
    if effects := scaling.scanner_effects:
        flags["not harmonised", "site or scanner"] = np.isnan(effects.at(study, records, last))

    packed = np.packbits(np.column_stack(list(flags.values())), axis=1)
    # As single strings of bytes, rows sort many times faster.
    _, first, which = np.unique(packed.view(f"S{packed.shape[1]}"), return_index=True, return_inverse=True)
    names = list(flags)
    texts = [_describe([names[at] for at in np.flatnonzero(np.unpackbits(each)).tolist()]) for each in packed[first]]
    return np.array(texts, object)[which.ravel()]


def _unusual_scans(study: Study, scaling: Scaling, records: Records, visits: NDArray[np.int64]) -> list[int]:
    mean, unusual = torch.tensor(scaling.scan_mean), []
    for block in in_blocks(study, visits):
        distance = read_scans(records, block).sub_(mean).flatten(2).square_().mean(2).sqrt().numpy()
        unusual.extend(block[(distance * scaling.scan_gain[0]).max(axis=1) > _UNUSUAL_SCAN])
    return unusual


def _describe(flags: list[tuple[str, str]]) -> str:
    kinds = dict.fromkeys(kind for kind, _ in flags)
    return "; ".join(f"{kind}: {', '.join(name for k, name in flags if k == kind)}" for kind in kinds) or "ok"
