"""Several networks of one architecture, as one."""

from collections.abc import Sequence

from torch import Tensor, nn

from surlon.features.batches import Batch
from surlon.models.network import Network


class Ensemble(Network):
    """`weight` times the mean of the members' outputs."""

    def __init__(self, members: Sequence[Network], weight: float) -> None:
        super().__init__()
        self.members, self.weight = tuple(members), weight
        self.registered = nn.ModuleList(members)

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch)[..., 0]

    def outputs(self, batch: Batch) -> Tensor:
        return self._joined([member.outputs(batch) for member in self.members])

    def run(self, batch: Batch, dropout_seed: int | None) -> Tensor:
        return self._joined([member.run(batch, dropout_seed) for member in self.members])

    def is_silent(self) -> bool:
        return not self.weight or all(member.is_silent() for member in self.members)

    def _joined(self, outputs: list[Tensor]) -> Tensor:
        return sum(outputs[1:], outputs[0]) * (self.weight / len(outputs))
