"""Two runs whose patients differ by a few would show those few in the difference between their sums."""

from typing import ClassVar
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

_SLOTS = 4096


class ChangedPatients(Question):
    """(slots,) for each earlier model, in a slot that follows from its name: how many patients differ from its own."""

    reveals: ClassVar[str] = "how many training patients are new, gone or changed since each earlier run"

    selection: Selection

    def shape(self, study: Study) -> tuple[int, ...]:
        return (_SLOTS,)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        counts = np.zeros(_SLOTS)
        if site.earlier:
            own = site.fingerprint(self.selection)
            for name, earlier in site.earlier.items():
                counts[crc32(name.encode()) % _SLOTS] += own.distance(earlier)
        return counts
