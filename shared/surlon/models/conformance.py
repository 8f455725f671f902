"""Whether a plug-in keeps the rules that federation and landmarks rest on. Only made-up patients are used."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.devices import seeded
from surlon.features.design import Design
from surlon.features.example import VISITS, example_batch, example_records
from surlon.features.group import FeatureGroup
from surlon.models.adapter import example_outputs, refusal
from surlon.models.network import Network
from surlon.models.predictor import build_network
from surlon.study.kinds import BUILT_IN
from surlon.study.schema import Study

_ROUNDING = 1e-9


def check_network(study: Study) -> None:
    """Raise `UserError`, with the cause and the remedy, if a plug-in's network cannot be trained rightly."""
    if study.model.kind in BUILT_IN or study.kind.network is None:
        return
    network, again = build_network(study), build_network(study)
    if differing := _differing(dict(network.named_buffers()) | network.constants(), again):
        raise refusal(
            study, f"'{differing}' is another each time that it is built. Draw it from torch's own random generator."
        )
    if not any(weight.requires_grad for name, weight in network.named_parameters() if name != "gain"):
        raise refusal(study, "its network has no weights to train. Give it some, or leave `network` out.")
    before = deepcopy(dict(network.named_buffers()) | network.constants())
    with seeded(0):
        example_outputs(study, network.train(), example_batch(study))
        if differing := _differing(before, network):
            raise refusal(
                study,
                f"'{differing}' changes during training, so each site would hold another, made from its own "
                "patients. Make it a parameter, or keep it constant.",
            )
        _stir(network.double())
    for training in (False, True):

        def first_patient(later: int, others: int, training: bool = training) -> NDArray[np.float64]:
            with seeded(0):
                batch = example_batch(study, torch.float64, later, others)
                return example_outputs(study, network.train(training), batch)[0].numpy()

        _require_own_past(study, "its network", first_patient)
    batch = example_batch(study, torch.float64)
    if not torch.equal(*(example_outputs(study, network.eval(), batch) for _ in range(2))):
        raise refusal(study, "its network is random in evaluation mode. Pass `training=self.training` to dropout.")


def check_features(design: Design) -> None:
    """The same for a plug-in's feature groups, once they have their statistics."""
    for group in design.groups if design.study.model.kind not in BUILT_IN else ():
        _check_group(design.study, group)


def _check_group(study: Study, group: FeatureGroup) -> None:
    subject, visits = f"its feature group {type(group).__name__}", np.array([VISITS - 2, VISITS - 1])

    def first_patient(later: int, others: int) -> NDArray[np.float64]:
        records = example_records(study, later, others)
        try:
            values = group.values(records, group.encode(records), np.arange(len(records.owner)))
        except Exception as error:
            hint = " A private study calls neither `fit` nor `screen`." * study.is_private
            raise refusal(study, f"{subject} failed on made-up patients ({error!r}).{hint} Correct it.") from error
        if np.shape(values) != (wanted := (len(records.owner), len(group.columns()))):
            raise refusal(
                study, f"{subject} returned shape {np.shape(values)}. Return (visits, columns), which is {wanted} here."
            )
        return np.nan_to_num(values[visits])

    _require_own_past(study, subject, first_patient)


def _require_own_past(study: Study, subject: str, first_patient: Callable[[int, int], NDArray[np.float64]]) -> None:
    """`first_patient(later, others)` gives their results without and with their last visit."""
    usual = first_patient(0, 0)
    if not np.isfinite(usual).all():
        raise refusal(study, f"{subject} gives numbers that are not finite on made-up patients. Correct it.")
    if not np.allclose(first_patient(0, 1), usual, _ROUNDING, _ROUNDING):
        raise refusal(
            study,
            f"{subject} makes a patient's score depend on other patients, and so on the site. Do not normalise, "
            "pool or attend across the first axis.",
        )
    if not np.allclose(first_patient(1, 0)[0], usual[0], _ROUNDING, _ROUNDING):
        raise refusal(
            study,
            f"{subject} reads visits after the landmark, which give the outcome away. Use only the visits so far: "
            "in a network, the first `batch.visible`.",
        )


def _differing(expected: dict[str, torch.Tensor], network: Network) -> str:
    found = dict(network.named_buffers()) | network.constants()
    differing = (name for name, value in found.items() if name not in expected or not value.equal(expected[name]))
    return next(differing, "").removeprefix("module.")


def _stir(network: Network) -> None:
    """Weights that start at zero would hide what the network does once it has trained."""
    network.load_vector(network.vector() + 0.1 * torch.randn(len(network.vector())).numpy())
