"""Patients as tensors for a network."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.devices import to_device
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import training_keys
from surlon.features.history import first_and_latest_scans, slope_factor, time_scale
from surlon.features.patch_statistics import Widths, patch_statistics
from surlon.features.patches import Patching, read_scans
from surlon.features.scaling import Scaling
from surlon.features.summaries import ranks, summary_values, summary_width
from surlon.features.table import table_values, table_views
from surlon.study.schema import Study

_WORTH_A_PASS = 32


class Batch(NamedTuple):
    """B patients with up to V visits each, seen from L landmarks, and their S scans. Only visits are padded.

    A network's score at a landmark may use the first `visible` visits, and no other patient.

    Examples:
        >>> def latest_values(batch):  # (B, L, views · columns)
        ...     return batch.table.take_along_dim(batch.visible[..., None] - 1, dim=1)
    """

    patches: Tensor
    """(S, patches, channels · pixels) each scan once, less the patches' means, in units of spread."""
    patch_statistics: Tensor
    """(S, patches, n) measures of each patch and of its change. n is 0 without `[model] patch_statistics`."""
    first_scan: Tensor
    """(S,) the row of the same patient's first scan."""
    slope_factor: Tensor
    """(S,) turns the change since that scan into a slope."""
    scan_gain: Tensor
    """(views, channels) turns a view of `patches` into units of its own spread."""
    scan_of_visit: Tensor
    """(B, V) a row of `patches`, or S for none."""
    table: Tensor
    """(B, V, views · columns) standardised, with the last observed value carried forward.

    With `[model] summaries`, a numeric column's level is its rank, as a normal score.
    """
    observed: Tensor
    """(B, V, columns) 1 where the visit itself has the value."""
    time: Tensor
    """(B, V) in units of `time_scale`."""
    at: Tensor
    """(B, L) the landmarks, in the same units."""
    visible: Tensor
    """(B, L) how many visits each landmark sees; at least 1."""
    keys: Tensor
    """(B,) each patient's own seed for dropout."""
    summaries: Tensor
    """(B, V, `summary_width`) standardised summaries of each input's history so far, and 0 where it has none."""
    seed: int | None = None
    """The training step's seed for dropout."""

    @property
    def floats(self) -> int:
        """Nearly all that it holds in memory."""
        return sum(part.numel() for part in (self.patches, self.patch_statistics, self.table, self.summaries))


def make_batch(
    study: Study,
    scaling: Scaling,
    records: Records,
    at: NDArray[np.float64],
    visible: NDArray[np.int64],
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Batch:
    """All of `records`. `at` and `visible` are (patients, landmarks)."""
    visits = np.arange(len(records.visit_time))
    place = records.owner, visits - records.offsets[records.owner]

    def floats(values: NDArray[np.floating]) -> Tensor:
        return to_device(torch.tensor(values, dtype=dtype), device)

    def integers(values: NDArray[np.integer]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.int64), device)

    def padded(values: NDArray[np.generic], fill: int = 0) -> NDArray:
        dense = np.full((len(records), place[1].max() + 1, *values.shape[1:]), fill, values.dtype)
        dense[place] = values
        return dense

    has_scan = records.scan_index >= 0
    scanned, scan_row = visits[has_scan], np.cumsum(has_scan) - 1
    first = first_and_latest_scans(records)[0][scanned]
    patching, gain = Patching.of(study), scaling.scan_gain
    if len(scanned):
        scans = to_device(read_scans(records, scanned), device).to(dtype).sub_(floats(scaling.scan_mean))
        patches = patching.cut(scans).mul_(floats(gain[0, :, None])).flatten(2)
    else:
        patches = floats(np.zeros((0, patching.patches, patching.channels * patching.pixels)))
    first_scan = integers(scan_row[first])
    to_slope = floats(slope_factor(records.visit_time[scanned] - records.visit_time[first], study))
    scan_gain = floats(np.divide(gain, gain[0], out=np.zeros_like(gain), where=gain[0] > 0))
    if len(scanned) and study.has_patch_statistics:
        means = patching.cut(floats(scaling.scan_mean)[None])[0].mean(-1) * floats(gain[0])
        statistics = patch_statistics(patching, patches, means, first_scan, to_slope, scan_gain)
    else:
        statistics = patches.new_zeros(*patches.shape[:2], sum(Widths.of(study)))
    views, numeric = table_views(study, records, visits), slice(len(study.data.numeric))
    table = np.arcsinh(scaling.standardise_table(views))
    if study.summarises:
        table[:, 0, numeric] = np.nan_to_num(ranks(study, scaling, views[:, 0, numeric]))
    return Batch(
        patches=patches,
        patch_statistics=statistics,
        first_scan=first_scan,
        slope_factor=to_slope,
        scan_gain=scan_gain,
        scan_of_visit=integers(padded(np.where(has_scan, scan_row, len(scanned)), fill=len(scanned))),
        table=floats(padded(table.reshape(len(visits), table.shape[1] * table.shape[2]))),
        observed=floats(padded(~np.isnan(table_values(study, records)))),
        time=floats(padded(records.visit_time / time_scale(study))),
        at=floats(at / time_scale(study)),
        visible=integers(np.maximum(visible, 1)),
        keys=integers((training_keys(records, study) >> np.uint64(33)).astype(np.int64)),
        summaries=floats(padded(np.nan_to_num(summary_values(study, scaling, records, visits)))),
    )


def floats_per_visit(study: Study) -> int:
    """Roughly what one visit holds in memory between the forward and the backward pass."""
    model, patching = study.model, Patching.of(study)
    sequence = 24 * model.width * model.sequence_layers + 4 * len(study.data.numeric) + summary_width(study)
    if not patching.channels:
        return sequence
    if study.kind.convolutional:
        return sequence + patching.patches * patching.pixels * (2 * patching.channels + 4 * model.filters)
    per_patch = patching.channels * patching.pixels + model.width * (6 + 16 * (model.vision_layers - 1))
    return sequence + patching.patches * (per_patch + sum(Widths.of(study)))


def chunks(study: Study, visits: NDArray[np.int64], floats: int) -> Iterator[NDArray[np.int64]]:
    """Positions in `visits`, the patients' numbers of visits, in groups that need about `floats` of memory.

    Patients with like numbers of visits go together, which leaves little padding. A large model may take up to four
    times that memory, because the fixed cost of a pass would swamp a handful of patients. For the same reason,
    the last group takes in a remainder of up to half its size.
    """
    order = np.argsort(-visits, kind="stable")
    per_visit, start = floats_per_visit(study), 0
    while start < len(order):
        longest = int(visits[order[start]])
        each = longest * (per_visit + longest * study.model.heads)
        size = max(1, floats // each, min(_WORTH_A_PASS, 4 * floats // each))
        size += size // 2 * (len(order) - start <= 1.5 * size)
        yield order[start : start + size]
        start += size
