"""The sums that show which fine patterns in the scans go with the outcome."""

from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import model_validator

from surlon.core.bundle import Array
from surlon.features.history import first_and_latest
from surlon.features.patches import Patching, in_blocks, read_scans
from surlon.features.scaling import Scaling
from surlon.features.site_inputs import rows_of, selected_rows
from surlon.features.workspace import Workspace
from surlon.models.kinds import kind_of
from surlon.questions.base import Question
from surlon.questions.cox import Stratum
from surlon.study.schema import Study


class DetailSums(Question):
    """(2, patches, channels, pixels) Σ U and Σ U² over patients, for each cosine component of each patch.

    A patient's U is that component of their latest scan times their martingale residual, summed over landmarks.
    """

    reveals: ClassVar[str] = "the sum of all scans, and of their squares, weighted by the patients' outcomes"
    wide: ClassVar[bool] = True

    stratum: Stratum
    cell_hazard: Array
    """(landmarks, cells) for a score of zero."""
    scaling: Scaling

    @model_validator(mode="after")
    def _one_hazard_for_each_cell(self) -> Self:
        if self.cell_hazard.size != self.stratum.size:
            raise ValueError("the hazards do not match the cells")
        return self

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        reads_patches = study.scan_channels > 0 and kind_of(study).components is None
        return super().applies_to(study) and study.model.linear_path and reads_patches

    def shape(self, study: Study) -> tuple[int, ...]:
        patching = Patching.of(study)
        return 2, patching.patches, patching.channels, patching.pixels

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        records, rows, patching = site.records, rows_of(site), Patching.of(site.study)
        cell, event = (part.cpu().numpy().ravel() for part in self.stratum.place(site))
        residual = event - np.append(self.cell_hazard, 0)[cell]
        scanned = first_and_latest(records, records.scan_index[:, None] >= 0)[1][rows.latest_visit, 0]
        chosen = selected_rows(site, self.stratum.selection)
        chosen = chosen[scanned[chosen] >= 0]
        owners = rows.patient[chosen]
        mean, gain = torch.tensor(self.scaling.scan_mean), torch.tensor(self.scaling.scan_gain[0, :, None])
        sums = torch.zeros(self.shape(site.study), dtype=torch.float64)
        for patients in in_blocks(site.study, np.unique(owners)):
            own = chosen[slice(*np.searchsorted(owners, [patients[0], patients[-1] + 1]))]
            scans = (read_scans(records, scanned[own]) - mean).flatten(1) * torch.tensor(residual[own, None])
            place = torch.from_numpy(np.searchsorted(patients, rows.patient[own]))
            weighted = scans.new_zeros(len(patients), mean.numel()).index_add_(0, place, scans)
            terms = patching.to_cosines(patching.cut(weighted.view(-1, *mean.shape))) * gain
            sums += torch.stack([terms.sum(0), terms.square().sum(0)])
        return sums.numpy()
