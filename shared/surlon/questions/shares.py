"""How one model's budget is divided among its stages. None of it bears on the guarantee."""

from typing import NamedTuple

from surlon.features.scaling import lacks_range
from surlon.study.schema import Study


class Shares(NamedTuple):
    """Of μ², whose rest is the linear score's. A pair runs from an ample budget to a scarce one."""

    life_table: float
    baseline: float
    normalisation: tuple[float, float]
    relevance: tuple[float, float]
    skips_relevance: bool
    """Whether few features count alike. Noisy prior scales then cost more accuracy than they bring."""
    clip: float
    """The bound on a patient's linear gradient, whose features have a length of about 1."""


_FIXED = Shares(0.08, 0.1, (0.14, 0.14), (0.26, 0.26), skips_relevance=False, clip=0.7)
_ADAPTED = Shares(0.04, 0.06, (0.12, 0.3), (0.2, 0.5), skips_relevance=True, clip=0.5)


def shares_of(study: Study) -> Shares:
    """A study that 0.1.0 accepted may have been charged by it, and a ledger holds a study to its plan."""
    return _ADAPTED if study.privacy.colluding_sites is not None or lacks_range(study).any() else _FIXED
