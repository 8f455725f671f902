"""Each patient's own gradient of a network's loss, for many patients in one pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from surlon.models.batches import Batch
from surlon.models.network import Network
from surlon.privacy.losses import Exposure, HasPatientLoss, cox_loss

_OF_EACH_SCAN = ("patches", "first_scan", "slope_factor")
_SHARED = ("scan_gain",)
_PATIENT_AXES = Batch(*(None if name in _SHARED else 0 for name in Batch._fields))  # type: ignore[arg-type]


class Patients(NamedTuple):
    """B batches of one patient each, stacked along a new first axis."""

    batch: Batch
    linear: Tensor
    """(B, 1, L) the linear score."""
    in_cohort: Tensor
    """(B, 1, L)"""
    targets: tuple[Tensor, ...]
    """(B, 1, L, …) an `Exposure`, or the network's own `patient_targets`."""

    @classmethod
    def of(cls, batch: Batch, linear: Tensor, in_cohort: Tensor, targets: tuple[Tensor, ...]) -> "Patients":
        """From an ordinary batch whose patients all have the same number of scans."""
        patients = len(batch.visible)
        scans = len(batch.patches) // patients
        offset = scans * torch.arange(patients, device=batch.visible.device)[:, None]
        fields = {
            name: value if name in _SHARED else value.unflatten(0, (patients, scans if name in _OF_EACH_SCAN else 1))
            for name, value in batch._asdict().items()
        }
        fields["first_scan"] = fields["first_scan"] - offset
        fields["scan_of_visit"] = (fields["scan_of_visit"] - offset[..., None]).clamp(max=scans)
        linear, in_cohort, *rest = (part.to(batch.time)[:, None] for part in (linear, in_cohort, *targets))
        return cls(Batch(**fields), linear, in_cohort, tuple(rest))

    def take(self, chosen: Tensor) -> "Patients":
        batch = Batch(
            *(part if axis is None else part[chosen] for part, axis in zip(self.batch, _PATIENT_AXES, strict=True))
        )
        return Patients(batch, self.linear[chosen], self.in_cohort[chosen], tuple(t[chosen] for t in self.targets))


class PatientLoss(nn.Module):
    """A network's loss, averaged over the study's landmarks. The baseline's `shift` (K,) trains beside it."""

    def __init__(self, network: Network, log_hazard: Tensor, dropout_seed: int | None) -> None:
        super().__init__()
        self.network, self.log_hazard, self.dropout_seed = network, log_hazard, dropout_seed
        self.shift = nn.Parameter(torch.zeros_like(log_hazard[0]))

    def forward(self, batch: Batch, linear: Tensor, in_cohort: Tensor, targets: tuple[Tensor, ...]) -> Tensor:
        if isinstance(self.network, HasPatientLoss):
            losses = self.network.patient_loss(batch, linear, targets, self.dropout_seed)
        else:
            score = linear + self.network(batch, self.dropout_seed)
            losses = cox_loss(score, self.log_hazard + self.shift, Exposure(*targets))
        return (losses * in_cohort).mean(1).sum()

    def gradients(self, patients: Patients) -> Tensor:
        """(B, weights + K) in the order of the network's vector, and then the shift."""
        names = [f"network.{name}" for name, _ in self.network.named_parameters()] + ["shift"]
        weights = {name: self.get_parameter(name).detach() for name in names}
        of_one = grad(lambda weights, patient: functional_call(self, weights, tuple(patient)))
        # The fused attention kernels have no rule for vmap on the CPU.
        with sdpa_kernel(SDPBackend.MATH):
            found = vmap(of_one, in_dims=(None, Patients(_PATIENT_AXES, 0, 0, 0)))(weights, patients)  # type: ignore[arg-type]
        return torch.cat([found[name].flatten(1) for name in names], dim=1)


def alike(scans: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """The positions of the patients with each number of `scans`."""
    return (np.flatnonzero(scans == count) for count in np.unique(scans))
