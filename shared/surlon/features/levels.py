"""The levels of categories that a model knows too little about. It has no effect for them, or only another level's."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Bundle
from surlon.data.cohort.records import Records
from surlon.features.history import latest_values
from surlon.features.table import input_of_columns
from surlon.study.schema import Study

Levels = dict[str, tuple[str, ...]]


class DoubtfulLevels(Bundle):
    unseen: Levels
    """Those that no training patient had."""
    rare: Levels

    @classmethod
    def of(cls, study: Study, shares: Floats, rows: Floats, fewest: Floats, *, exact: bool) -> Self:
        """From each column's mean over so many rows. A level is rare in fewer than `fewest`, shaped like both."""
        inputs, unseen, rare = input_of_columns(study), {}, {}
        for at, (name, levels) in enumerate(study.data.categorical.items(), len(study.data.numeric)):
            if len(own := np.flatnonzero(inputs == at)) and rows[own[0]]:
                counts = rows[own[0]] * np.append(1 - shares[own].sum(), shares[own])
                none = (counts < 0.5) & exact
                unseen[name] = tuple(np.array(levels)[none].tolist())
                rare[name] = tuple(np.array(levels)[(counts + 0.5 < fewest[own].max()) & ~none].tolist())
        return cls(unseen={k: v for k, v in unseen.items() if v}, rare={k: v for k, v in rare.items() if v})


def at_levels(study: Study, records: Records, levels: Levels) -> dict[str, NDArray[np.bool_]]:
    """For each of `levels`, as `column=level`: (n,) whose latest value in the column it is."""
    if not levels:
        return {}
    at_visits = np.where(records.categorical < 0, np.nan, records.categorical)
    codes = latest_values(records, at_visits, records.offsets[1:] - 1)
    return {
        f"{name}={level}": own == known.index(level)
        for own, (name, known) in zip(codes.T, study.data.categorical.items(), strict=True)
        for level in levels.get(name, ())
    }
