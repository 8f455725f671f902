"""A study and a question small enough to check by eye."""

from typing import ClassVar

import numpy as np

from surlon.core.bundle import Array
from surlon.data.cohort.records import Records
from surlon.data.study_file import load_study
from surlon.features.groups.patches import PatchSummaries
from surlon.features.question import Question
from surlon.questions.catalogue import COMMON
from surlon.study.kinds import BUILT_IN, part


class Scaled(Question):
    """`values` times the site's total follow-up."""

    reveals: ClassVar[str] = "the total follow-up"
    values: Array
    factor: float = 1.0

    def shape(self, study):
        return self.values.shape

    def compute(self, site):
        with np.errstate(over="ignore"):
            return self.values * site.records.time.sum() * self.factor


class WideScaled(Scaled):
    wide: ClassVar[bool] = True


def every_question():
    """By name, whether or not a given study may ask it."""
    groups = {part(feature) for kind in BUILT_IN.values() for feature in kind.features} | {PatchSummaries}
    return {each.__name__: each for each in (*COMMON, *(own for group in groups for own in group.questions))}


def study(**tables):
    data = {"patient": "id", "time": "time", "event": "event", "time_unit": "months", "numeric": ["age"]}
    return load_study({"data": data, "prediction": {"landmarks": [0], "horizons": [1]}} | tables)


def records(*times):
    n = len(times)
    return Records(
        patients=np.arange(n).astype(str),
        keys=np.arange(n, dtype=np.uint64),
        offsets=np.arange(n + 1),
        visit_time=np.zeros(n),
        numeric=np.zeros((n, 0)),
        categorical=np.zeros((n, 0), np.int32),
        scan_index=np.full(n, -1),
        time=np.array(times, float),
        event=np.ones(n, bool),
    )


def write_table(path, patients=12, time=2.0):
    rows = "".join(f"SECRET-{index},{time},{index % 2},{50 + index}\n" for index in range(patients))
    path.write_text("id,time,event,age\n" + rows)
    return path
