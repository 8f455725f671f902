"""Losses with one term a patient, which is what clipping needs.

A network trains privately on `cox_loss`, unless it has the two methods of `HasPatientLoss`. Nothing else is needed:
the linear score and the baseline are fitted first, privately, and stay fixed while the network descends its own loss.
Afterwards the baseline is fitted again, to the hazards that the trained model forecasts.
"""

from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.features.batches import Batch
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.grid import snap


@runtime_checkable
class HasPatientLoss(Protocol):
    def patient_targets(
        self, study: Study, baseline: Baseline, time: NDArray[np.float64], event: NDArray[np.bool_]
    ) -> tuple[Tensor, ...]:
        """What the loss needs of B patients' outcomes, as tensors shaped (B, L, …) for all L landmarks.

        This is plain code, but it may not raise on any outcome, and no patient may affect another's entries. At a
        landmark after the patient's follow-up the entries are ignored, and need only be finite.
        """

    def patient_loss(
        self, batch: Batch, linear: Tensor, targets: tuple[Tensor, ...], dropout_seed: int | None
    ) -> Tensor:
        """(B, L) the loss of each patient at each landmark, given their `linear` score (B, L).

        It runs under `torch.func.vmap` on one patient at a time, so terms that couple patients are left out. It may
        not branch on a tensor's values, index by a boolean mask or call `.item()`. The caller drops the landmarks at
        which the patient is not in the cohort, but a loss that is not finite there drops the whole patient.
        """


class Exposure(NamedTuple):
    """Follow-up after each of L landmarks, cut into K pieces. Whatever lies beyond the last piece is censored there."""

    share: Tensor
    """(…, K) how much of each piece the patient was at risk for, from 0 to 1."""
    event: Tensor
    """(…, K) 1 in the piece that holds the event."""

    @classmethod
    def of(cls, elapsed: NDArray[np.float64], event: NDArray[np.bool_], pieces: tuple[float, ...]) -> Self:
        """`elapsed` and `pieces`, the K + 1 edges, count from the landmark."""
        elapsed, begins, ends = snap(elapsed)[..., None], np.array(pieces[:-1]), np.array(pieces[1:])
        share = np.clip((elapsed - begins) / (ends - begins), 0, 1)
        return cls(torch.tensor(share), torch.tensor(1.0 * (event[..., None] & (begins < elapsed) & (elapsed <= ends))))


def cox_loss(score: Tensor, log_hazard: Tensor, exposure: Exposure) -> Tensor:
    """(…) Σ_k share_k·exp(a_k + r) − event_k·(a_k + r): the negative full log likelihood of one row.

    `score` r is (…), and `log_hazard` a is (…, K), the log of each piece's cumulative baseline hazard. Minimising over
    a leaves the Cox partial likelihood as the pieces get fine.
    """
    log_rate = log_hazard + score[..., None]
    return (exposure.share * log_rate.exp() - exposure.event * log_rate).sum(-1)


def cox_residuals(score: Tensor, log_hazard: Tensor, exposure: Exposure) -> Tensor:
    """(…, K) expected less observed events: the derivative of `cox_loss` in a_k + r."""
    return exposure.share * torch.exp(log_hazard + score[..., None]) - exposure.event
