"""The constants of a private plan that trade one error against another. None of them bears on the guarantee."""

from typing import NamedTuple

from surlon.features.scaling import lacks_range
from surlon.study.schema import Study


class Tuning(NamedTuple):
    life_table: float
    baseline: float
    normalisation: tuple[float, float]
    relevance: tuple[float, float]
    """Shares of one model's μ², whose rest is the linear score's. A pair runs from ample budgets to scarce ones."""
    clip: float
    """The bound on a patient's linear gradient, whose features have a length of about 1."""
    affordable_noise: float
    """The variance of noise that is accepted for weighting patients more evenly, as a share of that of chance."""
    pools_shifts: bool
    """Whether features that share a spread also move together, which noise disturbs far less."""
    skips_relevance: bool
    """Whether few features count alike. Noisy prior scales then cost more accuracy than they bring."""


FIRST = Tuning(
    0.08, 0.1, (0.14, 0.14), (0.26, 0.26), clip=0.7, affordable_noise=0.1, pools_shifts=False, skips_relevance=False
)
LEAN = Tuning(
    0.04, 0.06, (0.12, 0.3), (0.2, 0.5), clip=0.5, affordable_noise=0.03, pools_shifts=True, skips_relevance=True
)


def tuning_of(study: Study) -> Tuning:
    """A study that 0.1.0 accepted may have been charged by it, and must go on with the same plan and questions."""
    return LEAN if study.privacy.colluding_sites is not None or lacks_range(study).any() else FIRST
