"""One network under several sets of weights, in one pass.

For a few patients, a pass costs the same however few they are. An ensemble's members then pay that cost only once.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from surlon.features.batches import Batch
from surlon.models.network import Network

_SEEDS = 2**31
"""`KeyedDropout` reads no more of a seed."""


class _Outputs(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> Tensor:
        return self.network.run(batch, batch.seed)


def stacked_outputs(network: Network, weights: Tensor, batch: Batch, dropout_seeds: Sequence[int] | None) -> Tensor:
    """(members, B, L, outputs) a `stackable` network's `run`, with each row of `weights` and the seed for that row."""
    module, trainable = _Outputs(network), network.trainable
    parts = weights.split([weight.numel() for weight in trainable.values()], dim=1)
    named = {
        f"network.{name}": part.view(len(weights), *weight.shape)
        for (name, weight), part in zip(trainable.items(), parts, strict=True)
    }
    seeds = None if dropout_seeds is None else batch.keys.new_tensor([seed % _SEEDS for seed in dropout_seeds])

    def of_one(own: dict[str, Tensor], seed: Any) -> Tensor:
        # Under vmap the seed is a tensor, which a stackable network takes in place of the integer.
        return functional_call(module, own, (batch._replace(seed=seed),), tie_weights=False)

    # The fused attention kernels have no rule for vmap on the CPU.
    with sdpa_kernel(SDPBackend.MATH):
        return vmap(of_one, in_dims=(0, None if seeds is None else 0))(named, seeds)
