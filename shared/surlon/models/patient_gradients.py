"""Each patient's own gradient of a network's loss, for many patients in one pass.

How far a patient is padded depends on that patient alone. Weights can be chosen that overflow on padding, so if one
long history lengthened the others' padding, it could cancel all of their gradients.
"""

import secrets
import warnings
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from surlon.core.devices import is_out_of_memory, seeded
from surlon.core.errors import UserError
from surlon.features.batches import Batch
from surlon.models.network import Network, with_linear_score
from surlon.models.objectives.base import SeparableObjective

_OF_EACH_SCAN = ("patches", "patch_statistics", "slope_factor")
_OF_EACH_VISIT = ("scan_of_visit", "table", "observed", "time", "summaries")
_SHARED = ("scan_gain", "first_scan", "seed")
_OF_EACH_PATIENT = tuple(name for name in Batch._fields if name not in _SHARED)
_PATIENT_AXES = Batch(*(None if name in _SHARED else 0 for name in Batch._fields))  # type: ignore[arg-type]
_SIZES = np.unique([0, *(base * 2**power for base in (2, 3) for power in range(1, 31)), 2])
"""0, 2, 4, 6, 8, 12, 16, 24…: few enough to leave few passes, and close enough to waste little."""


def alike(visits: NDArray[np.int64], scans: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.int64], int, int]]:
    """The positions of the patients who are padded to the same numbers of visits and scans, and those numbers."""
    sizes = _SIZES[np.searchsorted(_SIZES, np.column_stack([visits, scans]))]
    for size in np.unique(sizes, axis=0):
        yield np.flatnonzero((sizes == size).all(axis=1)), int(size[0]), int(size[1])


class Patients(NamedTuple):
    """B batches of one patient each, stacked along a new first axis."""

    batch: Batch
    linear: Tensor
    """(B, 1, L) the linear score."""
    in_cohort: Tensor
    """(B, 1, L)"""
    targets: tuple[Tensor, ...]
    """(B, 1, L, …) the objective's `targets`."""

    @classmethod
    def of(cls, batch: Batch, visits: int, scans: int, outcomes: tuple[Tensor, ...]) -> Self:
        """From an ordinary batch, padded to `visits` and `scans`. `outcomes` are the other fields, each (B, L, …)."""
        has_scan = batch.scan_of_visit < len(batch.patches)
        owner, rank = has_scan.nonzero()[:, 0], has_scan.cumsum(1) - 1
        place = rank[has_scan]
        batch = batch._replace(first_scan=place.new_zeros(scans), scan_of_visit=rank.where(has_scan, scans))
        fields = {}
        for name, value in batch._asdict().items():
            if name in _OF_EACH_SCAN:
                fields[name] = value.new_zeros(len(has_scan), scans, *value.shape[1:]).index_put_((owner, place), value)
            elif name in _OF_EACH_VISIT:
                shape = len(value), 1, visits, *value.shape[2:]
                fields[name] = value.new_full(shape, scans if name == "scan_of_visit" else 0)
                fields[name][:, 0, : value.shape[1]] = value
            else:
                fields[name] = value if name in _SHARED else value[:, None]
        linear, in_cohort, *targets = (
            part.to(batch.time.device, batch.time.dtype if part.is_floating_point() else None)[:, None]
            for part in outcomes
        )
        return cls(Batch(**fields), linear, in_cohort, tuple(targets))

    def take(self, chosen: Tensor | int) -> "Patients":
        batch = self.batch._replace(**{name: getattr(self.batch, name)[chosen] for name in _OF_EACH_PATIENT})
        return Patients(batch, self.linear[chosen], self.in_cohort[chosen], tuple(t[chosen] for t in self.targets))


class PatientLoss(nn.Module):
    """A network's loss, averaged over the study's landmarks. The baseline's `shift` (pieces,) trains beside it."""

    def __init__(self, network: Network, objective: SeparableObjective, pieces: int, dropout_seed: int | None) -> None:
        super().__init__()
        self.network, self.objective, self.dropout_seed = network, objective, dropout_seed
        self.shift = nn.Parameter(next(network.parameters()).new_zeros(pieces))
        self.train(dropout_seed is not None)

    def forward(self, batch: Batch, linear: Tensor, in_cohort: Tensor, targets: tuple[Tensor, ...]) -> Tensor:
        added = self.network.outputs(batch._replace(seed=self.dropout_seed))
        outputs = with_linear_score(added.flatten(0, 1), linear.flatten())
        losses = self.objective.row_losses(outputs, tuple(part.flatten(0, 1) for part in targets), self.shift)
        return (losses.view_as(linear) * in_cohort).mean(1).sum()

    def gradients(self, patients: Patients, *, vectorised: bool = True) -> list[Tensor]:
        """(B, n) for each of the network's trainable parameters in order, and then for the shift.

        torch's own draws follow a patient's place in the batch, which one more patient would move. So they are secret.
        """
        with seeded(secrets.randbits(63), self.shift.device):
            return self._vectorised(patients) if vectorised else self._one_by_one(patients)

    def can_vectorise(self, patients: Patients) -> bool:
        """Whether `vmap` can run the network, as it cannot a fused recurrent layer. Ask with made-up `patients`."""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")
            try:
                self.gradients(patients)
            except (RuntimeError, UserError, UserWarning) as error:
                if is_out_of_memory(error):
                    raise
                return False
        return True

    def _vectorised(self, patients: Patients) -> list[Tensor]:
        weights = {f"network.{name}": weight.detach() for name, weight in self.network.trainable.items()}
        weights["shift"] = self.shift.detach()

        def of_one(patient: Patients) -> list[Tensor]:
            # Unlike `torch.func.grad`, this records no graph of the backward pass itself.
            loss, backward, *_ = vjp(lambda own: functional_call(self, own, tuple(patient)), weights)
            (found,) = backward(torch.ones_like(loss), retain_graph=False, create_graph=False)
            return [found[name].flatten() for name in weights]

        # The fused attention kernels have no rule for vmap on the CPU.
        with sdpa_kernel(SDPBackend.MATH):
            return vmap(of_one, in_dims=(Patients(_PATIENT_AXES, 0, 0, 0),), randomness="different")(patients)  # type: ignore[arg-type]

    def _one_by_one(self, patients: Patients) -> list[Tensor]:
        weights = [*self.network.trainable.values(), self.shift]
        losses = (self(*patients.take(one)) for one in range(len(patients.linear)))
        found = [torch.autograd.grad(loss, weights, materialize_grads=True) for loss in losses]
        return [torch.stack(parts).reshape(len(parts), -1) for parts in zip(*found, strict=True)]
