"""How much the hazard ratios may ask. Every number released is an equation in the patients' inputs."""

from collections.abc import Sequence
from typing import NamedTuple

from surlon.questions.cox import NUMBERS_FOR_A_SUM
from surlon.questions.hazard_sums import MOST_EXACT_STEPS, MOST_STEPS
from surlon.questions.null_model import is_narrow
from surlon.survival.event_times import MOST_DEGREE, EventTimes

_AMPLE_STEPS, _USUAL_STEPS, _FEWEST_STEPS = 8, 6, 4


class Allowance(NamedTuple):
    steps: int
    degree: int
    """The highest, of the curves over time."""
    in_full: bool
    """Whether the information is weighted by time too, and robust errors are given where they are not needed."""


def allowance(
    patients: int, terms: int, causes: Sequence[EventTimes], baselines: int, robust: bool, min_cell: int
) -> Allowance | None:
    """The most that keeps the numbers released under a quarter of those in the table, if anything does."""
    if min_cell == 1:
        return Allowance(MOST_EXACT_STEPS, 0, True)
    if not is_narrow(patients, terms, terms):
        return None
    options = [(MOST_DEGREE, True, _AMPLE_STEPS), *((degree, False, _USUAL_STEPS) for degree in (MOST_DEGREE, 2))]
    for degree, in_full, fewest in [*options, (1, False, _FEWEST_STEPS)]:
        curves = [times.basis(min(degree, times.highest_degree(min_cell)), min_cell).shape[1] for times in causes]
        # Products of two polynomials are polynomials, and the pooled score follows from the curves' sums.
        each_step = sum(2 * own - 1 + (own + baselines - 1) * terms for own in curves)
        matrices = 8 if in_full else 2 + robust
        once = len(causes) * baselines * (matrices * terms * (terms + 1) // 2 + 2 * terms)
        if (steps := (patients * terms // NUMBERS_FOR_A_SUM - once) // each_step) >= fewest:
            return Allowance(min(steps, MOST_STEPS), degree, in_full)
    return None
