"""What holds a network's weights back in an exact study."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from surlon.models.network import Network
from surlon.models.optimisers import Adam, ElasticNet
from surlon.study.schema import Study

Floats = NDArray[np.float64]


class Regularisation(NamedTuple):
    ridge: Floats
    """(weights,) the network's normal prior, for each event. So it counts for less in a larger study."""
    elastic_net: ElasticNet | None
    """The papers' penalty on every weight matrix: for a network alone, if the study gives a `penalizer`."""

    @classmethod
    def of(cls, study: Study, network: Network, events: float) -> Self:
        training, elastic_net = study.training, None
        if training.penalizer and not study.model.linear_path:
            elastic_net = ElasticNet.of(training.penalizer * network.penalised(), study.l1_ratios("network")[0])
        return cls(training.network_penalizer * network.prior_precision() / max(events, 1), elastic_net)

    def step(self, adam: Adam, gradient: Floats, rate: float) -> Adam:
        """Any entries after the network's weights are free."""
        free, size = gradient.shape[-1] - len(self.ridge), len(self.ridge)
        gradient = gradient.copy()
        gradient[..., :size] += self.ridge * adam.weights[..., :size]
        return adam.step(gradient, rate, self.elastic_net and self.elastic_net.padded(free))
