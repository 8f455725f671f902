"""Agreeing on a time grid, and counting on it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.questions.base import Ask
from surlon.questions.follow_up import FollowUpCounts, FollowUpReach
from surlon.study.schema import Study
from surlon.survival.grid import time_grid


def shared_grid(ask: Ask, study: Study) -> NDArray[np.float64]:
    """The study's grid, long enough for every site's follow-up. A maximum is not a sum, so a histogram bounds it."""
    reached = FollowUpReach.edges(study)[ask(FollowUpReach()) > 0]
    return time_grid(study.prediction, reached.max(initial=0))


def count(ask: Ask, edges: NDArray[np.float64], selections: Sequence[Selection]) -> NDArray[np.float64]:
    """(selections, landmarks, intervals, 2): events, and all exits."""
    return ask(FollowUpCounts(edges=edges, selections=tuple(selections)))
