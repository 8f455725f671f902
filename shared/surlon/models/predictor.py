"""Everything that turns a patient's visits into a risk score."""

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.core.devices import chunk_floats
from surlon.data.cohort.records import Records
from surlon.features.batches import chunks, make_batch
from surlon.features.design import linear_features
from surlon.features.patches import scan_summaries
from surlon.features.scaling import Scaling
from surlon.models.kinds import kind_of
from surlon.models.network import Network, with_linear_score
from surlon.study.schema import Study


def build_network(study: Study, smoothness: float) -> Network:
    """The study's network, with its first weights drawn from the study's seed."""
    build = kind_of(study).network
    if build is None:
        raise ValueError(f"a {study.model.kind} model has no network")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(study.seed)
        return build(study, smoothness)


class Predictor(Bundle):
    scaling: Scaling
    linear: Array
    """(features,) the weights of the linear score; empty without one."""
    network: Array | None = None
    """The network's weights, in the order of its parameters."""
    smoothness: float = 0

    def scores(
        self, study: Study, records: Records, at: NDArray[np.float64], device: str = "cpu"
    ) -> NDArray[np.float64]:
        """(n,) each patient's score from their visits up to their time in `at`. Each needs one such visit."""
        return self.outputs(study, records, at, device)[:, 0].numpy()

    def outputs(self, study: Study, records: Records, at: NDArray[np.float64], device: str = "cpu") -> torch.Tensor:
        """(n, outputs) the score, then the network's other outputs."""
        return self.outputs_over_time(study, records, at[:, None], device)[:, 0]

    def outputs_over_time(
        self, study: Study, records: Records, at: NDArray[np.float64], device: str = "cpu"
    ) -> torch.Tensor:
        """(n, times, outputs) for `at` shaped (n, times), with each scan encoded once. A first visit always counts.

        Computed in float64, so that a score does not depend on who else is in the batch.
        """
        visible = np.maximum(np.stack([records.visits_by(time) for time in at.T], axis=1), 1)
        visits, network = visible.max(axis=1), None
        if self.network is not None:
            network = build_network(study, self.smoothness).to(device, torch.float64)
            network.load_vector(self.network)
        scores, added = np.zeros(at.shape), torch.zeros(*at.shape, 1, dtype=torch.float64)
        for chunk in chunks(study, visits, chunk_floats(device) // 4):
            history = records.take(chunk, visits[chunk])
            if len(self.linear):
                latest = (history.offsets[:-1, None] + visible[chunk] - 1).ravel()
                summaries = scan_summaries(study, history, self.scaling.detail)
                features = linear_features(study, self.scaling, history, summaries, latest)
                scores[chunk] = (features * self.linear).sum(1).reshape(len(chunk), -1)
            if network is not None and not network.is_silent():
                batch = make_batch(study, self.scaling, history, at[chunk], visible[chunk], device, torch.float64)
                with torch.no_grad():
                    part = network.outputs(batch)
                added = added.expand(-1, -1, part.shape[2]).contiguous()
                added[chunk] = part.cpu()
        return with_linear_score(added.flatten(0, 1), torch.from_numpy(scores.ravel())).unflatten(0, at.shape)
