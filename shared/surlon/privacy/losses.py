"""Losses with one term a patient, which is what clipping needs.

A network trains privately on `cox_loss`, unless it has a method of its own:

    def patient_loss(self, batch: Batch, outcomes: Outcomes, dropout_seed: int | None) -> Tensor:
        '''(B,) each patient's loss: the sum over the landmarks in `outcomes.in_cohort`, divided by L.'''

Nothing else is needed. The method is called under `torch.func.vmap`, on one patient at a time, so a term that couples
patients (ranking, batch statistics) sees a batch of one and should be left out. It may not branch on a tensor's values,
index by a boolean mask or call `.item()`: multiply by `in_cohort` instead. It must be finite at landmarks outside the
cohort too, where `elapsed` is 0, or the patient's whole gradient is dropped. A model with its own loss has no linear
score. Its `Baseline` is the private estimate of the cohort's own hazard, and it is evaluated through `forecast`.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from surlon.models.batches import Batch


class Outcomes(NamedTuple):
    """What happened to B patients after each of L landmarks."""

    elapsed: Tensor
    """(B, L) from the landmark to the event or to censoring, in the study's unit; 0 outside the cohort."""
    event: Tensor
    """(B, L) 1 for the event; 0 for censoring, and outside the cohort."""
    in_cohort: Tensor
    """(B, L) 1 where the patient is in the landmark's cohort, otherwise 0."""


@runtime_checkable
class HasPatientLoss(Protocol):
    def patient_loss(self, batch: Batch, outcomes: Outcomes, dropout_seed: int | None) -> Tensor: ...


class Exposure(NamedTuple):
    """Follow-up cut into K pieces of time. Whatever lies beyond the last piece is censored there."""

    share: Tensor
    """(B, L, K) how much of each piece the patient was at risk for, from 0 to 1."""
    event: Tensor
    """(B, L, K) 1 in the piece that holds the event."""

    @classmethod
    def of(cls, outcomes: Outcomes, edges: Tensor) -> "Exposure":
        """`edges` (K + 1,) count from the landmark, and begin with 0."""
        elapsed, begins, ends = outcomes.elapsed[..., None], edges[:-1], edges[1:]
        share = ((elapsed - begins) / (ends - begins)).clamp(0, 1)
        return cls(share, outcomes.event[..., None] * (elapsed > begins) * (elapsed <= ends))


def cox_loss(score: Tensor, log_hazard: Tensor, exposure: Exposure) -> Tensor:
    """(B,) Σ_k share_k·exp(a_k + r) − event_k·(a_k + r), averaged over landmarks: the negative full log likelihood.

    `score` r is (B, L), and `log_hazard` a is (L, K), the log of each piece's cumulative baseline hazard. Minimising
    over a leaves Breslow's partial likelihood as the pieces get fine (Holford, Biometrics 1980).
    """
    log_rate = log_hazard + score[..., None]
    return (exposure.share * log_rate.exp() - exposure.event * log_rate).sum(-1).mean(-1)


def cox_residuals(score: Tensor, log_hazard: Tensor, exposure: Exposure) -> Tensor:
    """(B, L, K) expected less observed events: L times the derivative of `cox_loss` in a_k + r."""
    return exposure.share * torch.exp(log_hazard + score[..., None]) - exposure.event
