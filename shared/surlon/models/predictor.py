"""Everything that turns a patient's visits into a risk score."""

from copy import deepcopy
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.bundle import Array, Bundle
from surlon.core.devices import chunk_floats, seeded
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.batches import chunks, make_batch
from surlon.features.design import Design
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.models.adapter import Adapter
from surlon.models.ensemble import Ensemble
from surlon.models.network import Network, with_linear_score
from surlon.models.objectives.base import objective_of
from surlon.study.kinds import part
from surlon.study.schema import Study


def build_network(study: Study, smoothness: float = 0, member: int = 0) -> Network:
    """The study's network in evaluation mode, with the first weights that the seed gives that member."""
    study = study.model_copy(update={"model": study.model.model_copy(update={"smoothness": smoothness})})
    build = part(study.kind.network)
    with seeded(study.seed ^ member << 16):
        network = build(study) if isinstance(build, type) and issubclass(build, Network) else Adapter.of(study, build)
    return network.eval()


class Predictor(Bundle):
    scaling: Scaling
    linear: Array
    """(features,) the weights of the linear score; empty without one."""
    network: Array | None = None
    """The weights of each member of the ensemble in turn, in the order of its parameters."""
    # Left out at 1, so that a private question is byte for byte the one whose answer a ledger holds.
    network_weight: float = Field(1, ge=0, le=10, exclude_if=lambda weight: weight == 1)
    """A factor on the members' mean."""
    smoothness: float = 0
    constants: dict[str, Array] = Field(default_factory=dict)
    """The network's buffers and frozen parameters, which the members share."""

    @classmethod
    def untrained(cls, study: Study, scaling: Scaling) -> Self:
        smoothness = study.smoothness
        linear = cls(scaling=scaling, linear=np.zeros(len(scaling.feature_mean)), smoothness=smoothness)
        if study.kind.network is None:
            return linear
        network = build_network(study, smoothness)
        constants = {name: value.numpy() for name, value in network.constants().items()}
        return linear.replace(network=network.vector(), constants=constants)

    def linear_alone(self) -> Self:
        return self.replace(network=None, network_weight=1, constants={})

    def loaded_network(self, study: Study, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Ensemble:
        assert self.network is not None
        network = build_network(study, self.smoothness)
        network.load_state_dict({name: torch.tensor(value) for name, value in self.constants.items()}, strict=False)
        copies = (deepcopy(network) for _ in range(len(self.network) // len(network.vector()) - 1))
        ensemble = Ensemble([network, *copies], self.network_weight).eval()
        ensemble.to(device, dtype).load_vector(self.network)
        return ensemble

    def outputs(self, study: Study, records: Records, at: NDArray[np.float64], device: str = "cpu") -> torch.Tensor:
        """(n, outputs) the score, then the network's other outputs."""
        return self.outputs_over_time(study, records, at[:, None], device)[:, 0]

    def row_scores(self, study: Study, site: Workspace, selection: Selection) -> tuple[torch.Tensor, torch.Tensor]:
        """The site's selected rows, of which there must be some, and (rows, 1) their scores."""
        cohort = site.cohort(selection)
        patients = np.flatnonzero(cohort.any(axis=1))
        history = site.records.take(patients, site.rows.visible[patients].max(axis=1))
        at = np.broadcast_to(site.study.prediction.starts, cohort[patients].shape)
        scores = self.outputs_over_time(study, history, at, site.device)[torch.from_numpy(cohort[patients])][:, :1]
        return torch.from_numpy(site.selected_rows(selection)).to(site.device), scores.to(site.device)

    def outputs_over_time(
        self, study: Study, records: Records, at: NDArray[np.float64], device: str = "cpu"
    ) -> torch.Tensor:
        """(n, times, outputs) for `at` shaped (n, times), with each scan encoded once. A first visit always counts.

        Computed in float64, so that a score does not depend on who else is in the batch.
        """
        visible = np.maximum(np.stack([records.visits_by(time) for time in at.T], axis=1), 1)
        visits, (design, kept) = visible.max(axis=1), Design(study, self.scaling).compact(records)
        network = None if self.network is None else self.loaded_network(study, device, torch.float64)
        count = 1 if network is None else objective_of(study).output_count(study)
        scores, added = np.zeros(at.shape), torch.zeros(*at.shape, count, dtype=torch.float64)
        for chunk in chunks(study, visits, chunk_floats(device) // 4):
            history = records.take(chunk, visits[chunk])
            if len(self.linear):
                latest = (history.offsets[:-1, None] + visible[chunk] - 1).ravel()
                scores[chunk] = (design.matrix(history, latest) * self.linear[kept]).sum(1).reshape(len(chunk), -1)
            if network is not None and not network.is_silent():
                batch = make_batch(study, self.scaling, history, at[chunk], visible[chunk], device, torch.float64)
                with torch.no_grad():
                    added[chunk] = network.outputs(batch).cpu()
        return with_linear_score(added.flatten(0, 1), torch.from_numpy(scores.ravel())).unflatten(0, at.shape)
