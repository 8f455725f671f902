"""One site's patients for one study, with what it keeps warm between questions."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.devices import within_memory
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.questions.base import Question
from surlon.study.schema import Study

Kept = TypeVar("Kept")


class Workspace:
    def __init__(self, study: Study, records: Records, device: str = "cpu") -> None:
        self.study = study
        self.records = records
        self.device = device
        self.at_risk = np.stack([records.at_risk(start) for start in study.prediction.starts], axis=1)
        """(patients, landmarks) who is in each landmark's cohort."""
        self._kept: dict[Hashable, tuple[Hashable, Any]] = {}

    def ask(self, question: Question) -> NDArray[np.float64]:
        """Answer for these patients alone. The result stays at the site: only the gate may send anything."""
        answer = within_memory(lambda: question.compute(self), self.device, self._kept.clear)
        return np.asarray(answer, np.float64)

    def cohort(self, selection: Selection) -> NDArray[np.bool_]:
        """(patients, landmarks) who is both selected and in each landmark's cohort."""
        return self.at_risk & selection.mask(self.records, self.study)[:, None]

    def keep(self, slot: Hashable, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """The value in `slot` if it was built for `key`; otherwise build it, in place of the old one."""
        if slot not in self._kept or self._kept[slot][0] != key:
            self._kept.pop(slot, None)
            self._kept[slot] = key, build()
        return self._kept[slot][1]
