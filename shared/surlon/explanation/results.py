"""What is known about one patient's prediction."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.explanation.case import Case
from surlon.explanation.occlusion import Occlusion
from surlon.explanation.spaces import Space


@dataclass(frozen=True, eq=False)
class Explanation:
    case: Case
    """The prediction that is explained: the one at the last landmark."""
    predictions: pd.DataFrame
    """The rows that `predict` gives this patient, at successive landmarks."""
    curves: pd.DataFrame
    """`landmark`, `time` since the origin, and `survival` given event-free at the landmark.

    With competing events also `risk` and `competing_risk`, the two cumulative incidences.
    """
    contributions: pd.DataFrame
    """To the event's score."""
    competing_contributions: pd.DataFrame | None
    """To the competing event's score, if there is one."""
    occlusion: Occlusion | None
    """None without a scan."""
    spaces: tuple[Space | None, ...]
    """For each scan."""
    pictures: tuple[NDArray[np.float32], ...]
    """With `[scans] method = "pictures"`, each one in its own colours and size."""
    notes: tuple[str, ...]
    """What the user should know about how the table was read."""

    @property
    def explained(self) -> pd.DataFrame:
        """The rows of `predictions` at the last landmark."""
        return self.predictions[self.predictions["landmark"] == self.predictions["landmark"].max()]
