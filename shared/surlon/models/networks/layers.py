"""Small layers for any network, a plug-in's included."""

import torch
from torch import Tensor, nn

from surlon.features.batches import Batch

_LOW_31_BITS = 2**31 - 1


class KeyedDropout(nn.Dropout):
    """Dropout whose mask is a hash of the patient, the step and the position, and so of no site, chunk or device.

    Args:
        p: The share of the values that is dropped in training.
        place: Tells apart the uses in one network, from 0 to 15.
    """

    def __init__(self, p: float, place: int) -> None:
        super().__init__(p)
        self.place = place

    def forward(self, values: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        """`values` is (B, n, width). Outside a federation's steps, this is torch's own dropout."""
        if batch.seed is None or not (self.training and self.p):
            return super().forward(values)
        state = _mix(batch.keys ^ ((batch.seed * 16 + self.place) * 0x2545F491 & _LOW_31_BITS))
        position = torch.arange(values.shape[1] * values.shape[2], device=values.device).view(values.shape[1:])
        kept = _mix((state[:, None, None] + position * 0x3C6EF372) & _LOW_31_BITS) >= int(self.p * 2**31)
        return values * kept / (1 - self.p)


def _mix(state: Tensor) -> Tensor:
    for multiplier in (0x7FEB352D, 0x046CA68B):
        state = (state ^ (state >> 15)) * multiplier & _LOW_31_BITS
    return state ^ (state >> 16)
