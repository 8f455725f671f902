"""Summaries of each input's history, as known at a visit: its rank, gaps, extremes, mean and count."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.features.history import first_and_latest, has_history, running
from surlon.features.scaling import Scaling, Summaries
from surlon.features.table import measured
from surlon.study.schema import Study


class Summary(NamedTuple):
    name: str
    of_categories: bool = False
    """Whether a categorical input has it too."""
    of_history: bool = False
    """Whether it takes several visits to vary."""


SUMMARIES = (
    Summary("missing", of_categories=True),
    Summary("rank"),
    Summary("bend"),
    Summary("mean", of_history=True),
    Summary("lowest", of_history=True),
    Summary("highest", of_history=True),
    Summary("count", of_categories=True, of_history=True),
    Summary("mean bend", of_history=True),
)
"""In the order in which a growing cohort can afford them."""


def summary_spans(study: Study) -> dict[str, slice]:
    """Where each summary that the study has lies among all of them. Within it, the inputs are in the study's order."""
    spans, end = {}, 0
    for each in SUMMARIES if study.summarises else ():
        if has_history(study) or not each.of_history:
            inputs = study.data.inputs if each.of_categories else study.data.numeric
            spans[each.name] = slice(end, end := end + len(inputs))
    return spans


def summary_width(study: Study) -> int:
    """The length of a visit's row in `Batch.summaries`.

    Args:
        study: The study that the network is built for.

    Returns:
        Three for each numeric input and one for each category; eight and two if patients can have several visits by
        the last landmark; and 0 without `[model] summaries`.

    Examples:
        >>> surlon.summary_width(study.with_settings(model={"summaries": False}))
        0
    """
    return sum(span.stop - span.start for span in summary_spans(study).values())


def input_of_summaries(study: Study) -> NDArray[np.int64]:
    """(summaries,) each one's place among the study's inputs."""
    return np.array([at for span in summary_spans(study).values() for at in range(span.stop - span.start)], np.int64)


def summaries_of(study: Study, scaling: Scaling) -> Summaries:
    """The fitted ones or, before anything has been asked of the data, all of them with no knots."""
    if scaling.summaries is not None:
        return scaling.summaries
    width, none = summary_width(study), np.zeros((len(study.data.numeric), 1))
    return Summaries(knots=none, scores=none, mean=np.zeros(width), gain=np.ones(width), scored=np.ones(width, bool))


def ranks(study: Study, scaling: Scaling, values: Floats) -> Floats:
    """Normal scores of `values`, shaped (n, numeric columns). NaN stays NaN.

    A column without knots, such as one with two values, is standardised and damped instead.
    """
    fitted, numeric = summaries_of(study, scaling), slice(values.shape[1])
    scores = np.arcsinh((values - scaling.table_mean[numeric]) * scaling.table_gain[0, numeric])
    for column in np.flatnonzero(fitted.ranked):
        scores[:, column] = np.interp(values[:, column], fitted.knots[column], fitted.scores[column])
    return scores


def raw_summaries(study: Study, scaling: Scaling, records: Records, visits: NDArray[np.int64]) -> dict[str, Floats]:
    """Each (len(visits), inputs), and the rank of the `first` value. NaN for an input that was never measured."""
    records, visits = records.around(visits)
    seen, scores = measured(records), ranks(study, scaling, records.numeric)
    numeric = slice(scores.shape[1])
    first, latest = (
        np.where(index[visits] >= 0, np.take_along_axis(scores, index[visits], axis=0), np.nan)
        for index in first_and_latest(records, seen[:, numeric])
    )
    count = running(records, np.add, seen.astype(np.float64))[visits]
    count[count == 0] = np.nan
    found = {"first": first, "rank": latest, "missing": 1.0 * np.isnan(count), "bend": latest**2}
    if not has_history(study):
        return found
    mean = running(records, np.add, np.nan_to_num(scores))[visits] / count[:, numeric]
    return found | {
        "mean": mean,
        "mean bend": mean**2,
        "lowest": running(records, np.fmin, scores)[visits],
        "highest": running(records, np.fmax, scores)[visits],
        "count": np.log(count),
    }


def summary_values(study: Study, scaling: Scaling, records: Records, visits: NDArray[np.int64]) -> Floats:
    """(len(visits), `summary_width`) standardised. NaN for an input that was never measured."""
    if not study.summarises:
        return np.zeros((len(visits), 0))
    fitted, found = summaries_of(study, scaling), raw_summaries(study, scaling, records, visits)
    return (np.hstack([found[name] for name in summary_spans(study)]) - fitted.mean) * fitted.gain
