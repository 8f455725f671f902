"""Any `torch.nn.Module` as a study's network."""

from collections.abc import Callable
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from surlon.core.devices import is_out_of_memory, seeded
from surlon.core.errors import UserError
from surlon.features.batches import Batch
from surlon.features.example import LANDMARKS, PATIENTS, example_batch
from surlon.models.network import Network
from surlon.models.objectives.base import objective_of
from surlon.study.schema import Study


def refusal(study: Study, what: str) -> UserError:
    return UserError(f"[model] kind = '{study.model.kind}': {what}")


class Adapter(Network):
    """`gain` times the module's output. On a linear score the gain starts at 0, so training starts at that score."""

    def __init__(self, module: nn.Module, gain: float, study: Study) -> None:
        super().__init__()
        self.module, self.study = module, study
        self.gain = nn.Parameter(torch.tensor(gain))

    @classmethod
    def of(cls, study: Study, build: Callable[[Study], nn.Module]) -> Self:
        try:
            module = build(study)
        except Exception as error:
            raise refusal(
                study, f"its network could not be built ({error!r}). It is called with one argument, the study."
            ) from error
        if not isinstance(module, nn.Module):
            raise refusal(study, f"its network is a {type(module).__name__}. Return a torch.nn.Module.")
        for name, layer in module.named_modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                raise refusal(
                    study,
                    f"'{name}' is a {type(layer).__name__}, which makes a patient's score depend on the others in the "
                    "batch, and so on the site. Replace it with torch.nn.GroupNorm or torch.nn.LayerNorm.",
                )
        # A lazy layer takes its shape in this first pass.
        scores = example_outputs(study, module.eval(), example_batch(study))
        return cls(module, float(not (study.model.linear_path and scores.any())), study)

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch)[..., 0]

    def outputs(self, batch: Batch) -> Tensor:
        try:
            return self.gain * self.module(batch).reshape(*batch.at.shape, -1)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise _failure(self.study, batch, error) from error

    def run(self, batch: Batch, dropout_seed: int | None) -> Tensor:
        """Both trips of a step must see the same draws, and two chunks should not."""
        if dropout_seed is None:
            return super().run(batch, None)
        with seeded(hash((dropout_seed, int(batch.keys.sum()))), batch.keys.device):
            return super().run(batch, dropout_seed)


def example_outputs(study: Study, module: nn.Module, batch: Batch) -> Tensor:
    """The module's output for an `example_batch`, if it gives one of the right shape."""
    count = objective_of(study).output_count(study)
    wanted = [(PATIENTS, LANDMARKS)] * (count == 1) + [(PATIENTS, LANDMARKS, count)]
    try:
        with torch.no_grad():
            found = module(copy := deepcopy(batch))
    except UserError:
        raise
    except Exception as error:
        raise _failure(study, batch, error) from error
    if not all(map(torch.equal, copy[:-1], batch[:-1])):
        raise refusal(study, "its network changes its batch in place, and a site keeps each batch. Work on a copy.")
    if not isinstance(found, Tensor) or found.shape not in wanted:
        given = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise refusal(
            study,
            f"its network returned {given} for {PATIENTS} patients at {LANDMARKS} landmarks. Return a tensor of "
            f"shape {wanted[0]}, with an entry for each of `batch.visible`.",
        )
    return found


def _failure(study: Study, batch: Batch, error: Exception) -> UserError:
    shapes = ", ".join(f"{name} {tuple(getattr(batch, name).shape)}" for name in ("table", "patches", "visible"))
    return refusal(
        study,
        f"its network failed on a batch in {batch.table.dtype} ({error!r}). `forward` gets one surlon.Batch, here with "
        f"{shapes}. Size the layers from the study, allow for visits without a scan, and follow the batch's dtype.",
    )
