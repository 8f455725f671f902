"""Whether a plug-in keeps the rules that federation and landmarks rest on. Only made-up patients are used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.devices import seeded
from surlon.core.errors import UserError
from surlon.features.design import Design, feature_groups
from surlon.features.example import UNCHANGED, VISITS, Change, example_batch, example_records
from surlon.features.group import Column, FeatureGroup
from surlon.features.scaling import Scaling, public_scaling
from surlon.models.adapter import example_outputs, refusal
from surlon.models.network import Network
from surlon.models.predictor import build_network
from surlon.study.kinds import BUILT_IN
from surlon.study.schema import Study

_ROUNDING = 1e-9


def check_plugin(study: Study) -> None:
    """Raise `UserError`, with the cause and the remedy, if a plug-in cannot be trained rightly."""
    if study.model.kind in BUILT_IN:
        return
    names = set[str]()
    for kind in feature_groups(study):
        with _trying(
            study,
            f"its feature group {kind.__name__}",
            "It needs a `name`, `values`, and `columns` that need no statistics.",
        ):
            group = kind(study, public_scaling(study))
            if not all(isinstance(column, Column) for column in group.columns()):
                raise TypeError("`columns` must return a list of surlon.Column")
            if group.name in names:
                raise ValueError(f"another group is named '{group.name}' too")
        names.add(group.name)
        if study.is_private or kind.fit is FeatureGroup.fit:
            _check_group(group)
    if study.kind.network is not None:
        _check_network(study)


def check_features(study: Study, scaling: Scaling) -> None:
    """The same for feature groups that needed pooled statistics first."""
    for group in Design(study, scaling).groups if study.model.kind not in BUILT_IN else ():
        _check_group(group)


def _check_network(study: Study) -> None:
    network = build_network(study)
    if differing := _differing(_untrained_state(network), build_network(study)):
        raise refusal(
            study, f"'{differing}' is another each time that it is built. Draw it from torch's own random generator."
        )
    if list(network.trainable) == ["gain"]:
        raise refusal(study, "its network has no weights to train. Give it some, or leave `network` out.")
    before = deepcopy(_untrained_state(network))
    with seeded(0):
        example_outputs(study, network.train(), example_batch(study))
        if differing := _differing(before, network):
            raise refusal(
                study,
                f"'{differing}' changes during training, so each site would hold another, made from its own "
                "patients. Make it a parameter, or keep it constant.",
            )
        with _trying(study, "its network's backward pass", "Avoid in-place operations."):
            network(example_batch(study)).sum().backward()
        # Weights that start at zero would hide what the network does once it has trained.
        network.double().load_vector(network.vector() + 0.1 * torch.randn(len(network.vector())).numpy())

    def first_patient(training: bool, change: Change) -> NDArray[np.float64]:
        with seeded(0):
            return example_outputs(study, network.train(training), example_batch(study, torch.float64, change))[
                0
            ].numpy()

    batch = example_batch(study, torch.float64)
    if not torch.equal(*(example_outputs(study, network.eval(), batch).nan_to_num() for _ in range(2))):
        raise refusal(study, "its network is random in evaluation mode. Pass `training=self.training` to dropout.")
    _require_own_past(study, "its network", partial(first_patient, False), lengths=True)
    # Dropout's draws follow the batch's shape, so here that stays the same.
    _require_own_past(study, "its network", partial(first_patient, True), lengths=False)


def _check_group(group: FeatureGroup) -> None:
    study, subject = group.study, f"its feature group {type(group).__name__}"
    visits = np.array([VISITS - 2, VISITS - 1, VISITS])
    unfitted = "a private study calls neither `fit` nor `screen`" if study.is_private else "`screen` may find nothing"

    def first_patient(change: Change) -> NDArray[np.float64]:
        records = example_records(study, change)
        with _trying(study, subject, f"Correct it, and note that {unfitted}."):
            values = group.values(records, group.encode(records), visits)
        if np.shape(values) != (wanted := (len(visits), len(group.columns()))):
            raise refusal(
                study, f"{subject} returned shape {np.shape(values)}. Return (visits, columns), which is {wanted} here."
            )
        return np.nan_to_num(values[:2])

    _require_own_past(study, subject, first_patient, lengths=True)


def _require_own_past(
    study: Study, subject: str, first_patient: Callable[[Change], NDArray[np.float64]], *, lengths: bool
) -> None:
    """`first_patient` gives their results without and with their last visit."""
    usual = first_patient(UNCHANGED)
    if not np.isfinite(usual).all():
        raise refusal(study, f"{subject} gives numbers that are not finite on made-up patients. Correct it.")
    if not np.allclose(first_patient(Change(others=True, lengths=lengths)), usual, _ROUNDING, _ROUNDING):
        raise refusal(
            study,
            f"{subject} makes a patient's score depend on other patients, and so on the site. Do not normalise, "
            "pool or attend across the first axis, or over the padding after a patient's last visit.",
        )
    if not np.allclose(first_patient(Change(later=True, lengths=lengths))[0], usual[0], _ROUNDING, _ROUNDING):
        raise refusal(
            study,
            f"{subject} reads visits after the landmark, which give the outcome away. Use only the visits so far: "
            "in a network, the first `batch.visible`.",
        )


@contextmanager
def _trying(study: Study, subject: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise refusal(study, f"{subject} failed on made-up patients ({error!r}). {remedy}") from error


def _untrained_state(network: Network) -> dict[str, torch.Tensor]:
    return dict(network.named_buffers()) | network.constants()


def _differing(expected: dict[str, torch.Tensor], network: Network) -> str:
    found = _untrained_state(network).items()
    differing = (name for name, value in found if name not in expected or not value.equal(expected[name]))
    return next(differing, "").removeprefix("module.")
