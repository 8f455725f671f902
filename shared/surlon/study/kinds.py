"""What each kind of model is made of. No other file asks which kind it has.

Parts are named by import path, as entry points are, so that reading a study does not import torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from surlon.core.settings import Section

ENTRY_POINT_GROUP = "surlon.models"

TABLE = "surlon.features.groups.table:Table"
DAMPED_TABLE = "surlon.features.groups.table:DampedTable"
SUMMARIES = "surlon.features.groups.summaries:TableSummaries"
SPLINES = "surlon.features.groups.splines:Splines"
SCANS = "surlon.features.groups.scans:ScanFeatures"
MEAN_COMPONENTS = "surlon.features.groups.components:MeanComponents"
LONGITUDINAL_COMPONENTS = "surlon.features.groups.components:LongitudinalComponents"
COX = "surlon.models.objectives.cox:Cox"
MIXTURE = "surlon.models.objectives.mixture:MixtureHazards"


class Options(Section):
    """The base of a plug-in's own settings, which a study gives under `[model.options]`.

    The network finds them in `study.model.options`, with their defaults filled in.

    Examples:
        >>> class GruOptions(Options):
        ...     hidden: int = 32
        >>> ModelKind(network="my_package.models:VisitGru", options=GruOptions).options().hidden
        32
    """


@dataclass(frozen=True)
class ModelKind:
    """A model: a penalised linear score on some feature groups, a network, or their sum.

    Another package registers one under the entry point group `surlon.models`. Each part is the object itself, or
    its import path as `"module:name"`.

    Args:
        network: Builds a `torch.nn.Module` from the `Study`. The module maps a `Batch` to scores shaped
            (patients, landmarks). None for a linear model.
        features: The `FeatureGroup` classes of the linear score.
        objective: The `Objective` class: the loss, and how scores become survival curves.
        options: The `Options` class that validates `[model.options]`, if the kind has settings of its own.
        fixed: `[model]` keys that always have these values.
        published: `[model]` keys that `preset = "paper"` leaves as they are here.
        smoothness: The default of `[model] smoothness`.
        calibrated: Whether isotonic calibration is on by default.
        summaries: Whether `[model] summaries` is on by default, if the kind has a network.
        needs_scans: Whether a study without scans is refused.
        without_scans: What the report says of a study without scans.
        private: Whether it can train under differential privacy. It cannot if a feature group needs exact sums.
        convolutional: Whether the network keeps maps as large as a scan, which sets the size of a chunk.
        insight: Whether reports show PROMISE-AD's attributions, attention and components.

    Examples:
        >>> gru = ModelKind(network="my_package.models:VisitGru")
        >>> gru.features == (DAMPED_TABLE, SCANS)
        True
    """

    network: Callable[..., Any] | str | None = None
    features: tuple[type | str, ...] = (DAMPED_TABLE, SCANS)
    objective: type | str = COX
    options: type[Options] = Options
    fixed: Mapping[str, Any] = field(default_factory=dict)
    published: Mapping[str, Any] = field(default_factory=dict)
    smoothness: float = 0
    calibrated: bool = False
    summaries: bool = True
    needs_scans: bool = False
    without_scans: str = ""
    private: bool = True
    convolutional: bool = False
    insight: bool = False


_LEVELS_ONLY = {"changes": False}

BUILT_IN = {
    "surlonformer": ModelKind("surlon.models.networks.surlonformer:SurLonFormer", smoothness=16),
    "cox": ModelKind(features=(TABLE, SCANS), fixed=_LEVELS_ONLY),
    "promise": ModelKind(
        "surlon.models.networks.promise:Promise",
        objective=MIXTURE,
        published={"visit_times": True, "changes": True},
        smoothness=16,
        calibrated=True,
        insight=True,
    ),
    "cnn-lstm": ModelKind(
        "surlon.models.networks.cnn_lstm:CnnLstm",
        fixed={"changes": False, "linear_path": False},
        summaries=False,
        without_scans="The study has no scans, so this cnn-lstm model has no CNN: "
        "it is an LSTM over the table's visits.",
        convolutional=True,
    ),
    "fpca-cox": ModelKind(
        features=(TABLE, MEAN_COMPONENTS), fixed=_LEVELS_ONLY, smoothness=16, needs_scans=True, private=False
    ),
    "lofpca-cox": ModelKind(
        features=(TABLE, LONGITUDINAL_COMPONENTS), fixed=_LEVELS_ONLY, smoothness=16, needs_scans=True, private=False
    ),
}


class MissingKindError(ValueError):
    """The kind is not installed here, or its package cannot be loaded."""


def kind_names() -> list[str]:
    """The built-in kinds, then those that other packages have installed."""
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names.difference(BUILT_IN))]


@cache
def find_kind(name: str) -> ModelKind:
    """Only installed code is ever loaded: a study or a model file can name a kind, and never bring one."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    points = entry_points(group=ENTRY_POINT_GROUP, name=name)
    if not points:
        raise MissingKindError(
            f"no model kind '{name}' is installed here. Use one of {', '.join(kind_names())}, or install the package "
            f"that lists '{name}' under the entry point group {ENTRY_POINT_GROUP}."
        )
    if len(targets := sorted({point.value for point in points})) > 1:
        raise MissingKindError(f"the model kind '{name}' is both {' and '.join(targets)}. Uninstall one of them.")
    try:
        found = points[name].load()
        kind = found if isinstance(found, ModelKind) else ModelKind(network=found)
        for each in (kind.network, kind.objective, *kind.features):
            if each is not None and not callable(part(each)):
                raise TypeError(f"{each!r} is neither a surlon.ModelKind nor a class or function")
    except Exception as error:
        raise MissingKindError(
            f"the model kind '{name}' could not be loaded from {targets[0]} ({type(error).__name__}: {error}). "
            "Correct that entry point, and install its package again."
        ) from error
    return kind


@cache
def part(named: Any) -> Any:
    """The object that a field of a `ModelKind` names."""
    return resolve_name(named) if isinstance(named, str) else named
