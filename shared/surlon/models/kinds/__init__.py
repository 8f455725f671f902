"""The model kinds. Each is one module here, named for the kind, that defines `KIND`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Literal

from surlon.models.network import Network
from surlon.study.schema import Study


@dataclass(frozen=True)
class Kind:
    """A score is a penalised linear score, a network's output, or their sum."""

    network: Callable[[Study, float], Network] | None = None
    """Builds the network from the study and the smoothness of its patch projection."""
    smoothness: tuple[float, ...] = (0,)
    """What to try when the study has scans and gives no smoothness."""
    damps_outliers: bool = True
    """Whether the linear score sees asinh(z) in place of a standardised value z."""
    components: Literal["mean", "longitudinal"] | None = None
    """Which principal component scores the linear score sees in place of the patches' summaries."""
    mixture: bool = False
    """Whether the network's outputs are a mixture of hazards on the linear score's baseline, not just a Cox score."""


def kind_of(study: Study) -> Kind:
    return _named(study.model.kind)


@cache
def _named(name: str) -> Kind:
    return import_module(f"{__name__}.{name.replace('-', '_')}").KIND
