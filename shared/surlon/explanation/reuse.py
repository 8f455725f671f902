"""Masked scores that reuse whatever a mask leaves alone.

A patch's summaries, statistics and token depend on no other patch. So the same part of every patch is masked at once,
and each region then borrows its own patch from the result. A scan is encoded again only if it is masked, or if the
first scan is and the network reads the change from it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surlon.core.devices import chunk_floats, within_memory
from surlon.data.cohort.records import Records
from surlon.explanation.case import Case
from surlon.explanation.masks import masked_copies
from surlon.explanation.regions import Regions
from surlon.features.batches import Batch, floats_per_visit, make_batch
from surlon.features.group import FeatureGroup
from surlon.features.groups.descriptors import Descriptors
from surlon.features.groups.morphometry import Morphometry
from surlon.features.groups.patches import PatchSummaries
from surlon.features.patches import Patching
from surlon.models.network import Network, bound_score
from surlon.models.networks.vision import VisionEncoder

_ABOUT_SCANS = ("patches", "patch_statistics", "first_scan", "slope_factor", "scan_gain", "scan_of_visit", "seed")


@dataclass(frozen=True, eq=False)
class _Versions:
    """The few copies of a patient that hold every version of a scan that the maps need. The first is unmasked."""

    fills: NDArray[np.int64]
    """(copies, scans)"""
    rows: NDArray[np.int64]
    """(1 + maps, scans) among all the copies' scans, those of the unmasked patient and of each map."""

    @classmethod
    def of(cls, fills: NDArray[np.int64], *, reads_first: bool) -> Self:
        own = np.pad(fills, ((1, 0), (0, 0)))
        first = np.broadcast_to(own[:, :1], own.shape) if reads_first else own
        pairs, copy = np.unique(np.column_stack([first.ravel(), own.ravel()]), axis=0, return_inverse=True)
        scan = np.arange(own.shape[1])
        return cls(pairs[:, np.minimum(scan, 1)], copy.reshape(own.shape) * len(scan) + scan)


def can_reuse(case: Case) -> bool:
    """Not if a feature spans the whole scan, as a principal component or a picture's relative patch does."""
    return all(
        type(group) in (PatchSummaries, Morphometry, Descriptors) for group in case.design.groups if group.reads_scans
    )


def scores_by_reuse(case: Case, fills: NDArray[np.int64], regions: Regions) -> NDArray[np.float64]:
    """The same as `scores_by_whole_model`."""
    predictor, versions = case.model.predictor, _Versions.of(fills, reads_first=case.study.model.changes)
    ensemble = None if predictor.network is None else predictor.loaded_network(case.study, case.device, torch.float64)
    members = () if ensemble is None or ensemble.is_silent() else ensemble.members
    networks = [_MaskedNetwork(case, versions, member) for member in members]
    scores = np.zeros((len(fills), len(regions)))
    for part in np.unique(regions.part):
        chosen = regions.part == part
        masks = np.broadcast_to(chosen[regions.labels], (len(versions.fills), *regions.labels.shape))
        copies = masked_copies(case, versions.fills, masks)
        if len(predictor.linear):
            scores[:, chosen] = _linear_scores(case, versions, copies)[:, regions.patch[chosen]]
        for network in networks:
            added = within_memory(partial(network.scores, copies, regions.patch[chosen]), case.device)
            scores[:, chosen] += added * predictor.network_weight / len(networks)
    return bound_score(torch.from_numpy(scores)).numpy()


def _linear_scores(case: Case, versions: _Versions, copies: Records) -> NDArray[np.float64]:
    """(maps, patches) with one patch masked. The score is a sum over patches, so one term of it is exchanged."""
    patients = case.copies(len(versions.rows))

    def reused(group: FeatureGroup) -> Any:
        if not group.reads_scans:
            return group.encode(patients)
        known = group.encode(copies)[copies.scan_index >= 0]
        encoded = np.zeros((len(patients.visit_time), *known.shape[1:]), known.dtype)
        encoded[patients.scan_index >= 0] = known[versions.rows.ravel()]
        return encoded

    features, weights = case.design.matrix(patients, patients.offsets[1:] - 1, reused), case.model.predictor.linear
    by_patch = weights.copy()
    for group in case.design.groups:
        if isinstance(group, Morphometry):
            own = case.design.spans[group.name]
            by_patch[own] = group.weights_by_patch(weights[own])
    moves = (features[1:] - features[0]) * by_patch
    patch, bins = case.design.of_columns("patch") + 1, Patching.of(case.study).patches + 1
    return features[0] @ weights + np.stack([np.bincount(patch, moved, bins)[1:] for moved in moves])


class _FromTokens(nn.Module):
    """Stands in for a vision encoder, on a batch that holds tokens where it would hold patches."""

    def __init__(self, encoder: VisionEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, batch: Batch) -> Tensor:
        return self.encoder.encode(batch.patches, batch)


class _MaskedNetwork:
    def __init__(self, case: Case, versions: _Versions, network: Network) -> None:
        self.case, self.versions, self.network = case, versions, network
        self.vision = None
        for name, module in list(self.network.named_children()):
            if isinstance(module, VisionEncoder):
                self.vision = module
                self.network.add_module(name, _FromTokens(module))

    @torch.no_grad()
    def scores(self, copies: Records, patches: NDArray[np.int64]) -> NDArray[np.float64]:
        """(maps, len(patches)) what the network adds with one of `patches` as it is in `copies`."""
        case, column = self.case, np.ones((len(copies), 1), np.int64)
        view = np.full(column.shape, case.at, np.float64), column * len(case.history.visit_time)
        batch = make_batch(case.study, case.model.predictor.scaling, copies, *view, case.device, torch.float64)
        floats = floats_per_visit(case.study)
        if self.vision is not None:
            floats -= batch.patches[0].numel()
            batch = batch._replace(patches=self.vision.project(batch))
        step = max(1, chunk_floats(case.device) // (floats * len(batch.patches)))
        added = [
            self.network(self._one_patch_each(batch, some))[:, 0]
            for some in torch.tensor(patches, device=case.device).split(step)
        ]
        return torch.cat(added).view(len(patches), -1).T.cpu().numpy()

    def _one_patch_each(self, batch: Batch, patches: Tensor) -> Batch:
        """A patient for each of `patches` and each map. They share the scans that are alike."""
        device, scans = patches.device, len(self.case.scanned)
        rows = torch.tensor(self.versions.rows[1:], device=device)
        touched, each = rows[rows >= scans].unique(), torch.arange(len(patches), device=device)
        unmasked = torch.arange(scans, device=device)
        source = torch.cat([unmasked, touched.repeat(len(patches))])

        def borrowing(known: Tensor) -> Tensor:
            values = known[source % scans]
            masked = values[scans:].unflatten(0, (len(patches), len(touched)))
            masked[each, :, patches] = known[touched, patches[:, None]]
            return values

        # Where each of the batch's scans has gone, for each of `patches`. The last entry is for a visit without one.
        place = torch.full((len(patches), len(batch.patches) + 1), len(source), device=device)
        place[:, :scans] = unmasked
        place[:, touched] = torch.arange(scans, len(source), device=device).view(len(patches), -1)
        of_visit = torch.nn.functional.pad(rows, (0, 1), value=-1)[:, batch.scan_of_visit[0].clamp_max(scans)]
        first = torch.zeros(len(batch.patches), dtype=torch.int64, device=device)
        first[rows] = rows[:, :1]
        alike = {
            name: value[:1].expand(len(patches) * len(rows), *value.shape[1:])
            for name, value in batch._asdict().items()
            if name not in _ABOUT_SCANS
        }
        return batch._replace(
            patches=borrowing(batch.patches),
            patch_statistics=borrowing(batch.patch_statistics),
            first_scan=torch.cat([torch.zeros_like(unmasked), place[:, first[touched]].flatten()]),
            slope_factor=batch.slope_factor[source],
            scan_of_visit=place[:, of_visit].flatten(0, 1),
            **alike,
        )
