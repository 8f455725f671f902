"""CNN-LSTM, a comparison method of the SurLonFormer paper: convolutions → LSTM over visits → survival head."""

from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from surlon.features.batches import Batch
from surlon.features.history import view_count
from surlon.features.patches import Patching
from surlon.features.table import column_names
from surlon.models.network import Network
from surlon.models.networks.head import SurvivalHead
from surlon.models.networks.layers import KeyedDropout
from surlon.study.schema import Study


class PooledConvolution(nn.Module):
    """A convolution of width 3, then the mean of each 2 × 2. Pooling the kernel instead skips most of the outputs."""

    def __init__(self, axes: int, channels: int, filters: int) -> None:
        super().__init__()
        self.volume = axes == 3
        self.kernel = (nn.Conv3d if self.volume else nn.Conv2d)(channels, filters, 3)

    def forward(self, scans: Tensor) -> Tensor:
        convolve, pool = (torch.conv3d, functional.avg_pool3d) if self.volume else (torch.conv2d, functional.avg_pool2d)
        odd = [pad for side in reversed(scans.shape[2:]) for pad in (0, side % 2)]
        kernel = pool(self.kernel.weight, 2, stride=1, padding=1)
        return convolve(functional.pad(scans, odd) if any(odd) else scans, kernel, self.kernel.bias, 2, 1)


class ConvolutionalEncoder(nn.Module):
    """Blocks of convolution, pooling, normalisation and ReLU, each of which halves the scan.

    The paper's batch normalisation would make a patient's score depend on who else is at the site. Group
    normalisation looks at one scan.
    """

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.patching = Patching.of(study)
        channels, filters, size = study.scan_channels, study.model.filters, study.scans.shape
        self.blocks = nn.Sequential()
        for _ in range(study.model.convolutions):
            layers = PooledConvolution(len(size), channels, filters), nn.GroupNorm(1, filters), nn.ReLU()
            self.blocks.extend(nn.Sequential(*layers))
            channels, size = filters, tuple(-(-side // 2) for side in size)
        self.features = channels * prod(size)

    def forward(self, batch: Batch) -> Tensor:
        """(B, V, features) zero for a visit without a scan."""
        encoded = self.blocks(self.patching.join(batch.patches)).flatten(1)
        return functional.pad(encoded, (0, 0, 0, 1))[batch.scan_of_visit]


class Recurrence(nn.Module):
    """One LSTM layer. Torch's fused one cannot be mapped over patients, which private gradients need."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_visit = nn.Linear(inputs, 4 * width)
        self.from_state = nn.Linear(width, 4 * width, bias=False)

    def forward(self, visits: Tensor) -> Tensor:
        """(B, V, inputs) → (B, V, width) the hidden state after each visit."""
        state = memory = visits.new_zeros(len(visits), self.from_state.in_features)
        states = []
        for gates in self.from_visit(visits).unbind(1):
            admit, keep, candidate, emit = (gates + self.from_state(state)).chunk(4, dim=-1)
            memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
            state = emit.sigmoid() * memory.tanh()
            states.append(state)
        return torch.stack(states, dim=1)


class CnnLstm(Network):
    """An LSTM over the visits' convolved scans. The head reads its state at the last visit before each landmark.

    Args:
        study: Its `[model]` gives the sizes, and its `[data]` and `[scans]` say which parts there are.
    """

    def __init__(self, study: Study) -> None:
        super().__init__()
        settings, columns = study.model, len(column_names(study))
        covariates = columns * view_count(study)
        self.visit_dropout, self.summary_dropout = (KeyedDropout(settings.dropout, place) for place in (0, 1))
        self.vision = ConvolutionalEncoder(study) if study.scan_channels else None
        inputs = covariates + columns if self.vision is None else self.vision.features
        sizes = [inputs] + [settings.width] * (settings.sequence_layers - 1)
        self.sequence = nn.Sequential(*(Recurrence(size, settings.width) for size in sizes))
        self.head = SurvivalHead(study, start_at_zero=settings.linear_path)

    def forward(self, batch: Batch) -> Tensor:
        # As published, covariates reach only the head. Without scans they are all that a visit has.
        visits = torch.cat([batch.table, batch.observed], dim=-1) if self.vision is None else self.vision(batch)
        states = self.sequence(self.visit_dropout(visits, batch))
        summary = states.take_along_dim(batch.visible[..., None] - 1, dim=1)
        return self.head(self.summary_dropout(summary, batch), batch)
