"""What each input adds to a patient's risk score, by running the whole model without it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.core.wording import number_text
from surlon.explanation.case import Case
from surlon.explanation.masks import Fill, masked_copies

SCANS = "scans"
MISSING = "missing"
_TYPICAL = "a typical patient's"


class Contribution(NamedTuple):
    input: str
    value: str
    """The patient's latest."""
    reference: str
    contribution: float
    """The score, less the score with the input at its reference at every visit that had it, or else at the latest."""
    from_change: float
    """The score, less the score with the input held at the patient's first value, or scans on their usual course."""


def contributions(case: Case) -> pd.DataFrame:
    """One row an input, the largest first."""
    rows = [*_numeric(case), *_categorical(case), *_scans(case)]
    rows.sort(key=lambda row: -abs(row.contribution))
    return pd.DataFrame(rows, columns=Contribution._fields).round(10)


def _numeric(case: Case) -> Iterator[Contribution]:
    scaling = case.model.predictor.scaling
    for column, name in enumerate(case.study.data.numeric):
        seen, mean = ~np.isnan(case.history.numeric[:, column]), scaling.table_mean[column]
        reference = number_text(mean, 4) if scaling.table_gain[0, column] else "not used"
        if not len(own := case.history.numeric[seen, column]):
            yield Contribution(name, MISSING, reference, _of_a_gap(case, "numeric", column, [mean])[0], 0)
            continue
        effects = _effects(case, "numeric", column, seen, [mean, own[0]])
        yield Contribution(name, number_text(own[-1], 6), reference, *effects)


def _categorical(case: Case) -> Iterator[Contribution]:
    """No patient is the mean of a category, so the scores at its levels are averaged by their training shares."""
    start = len(case.study.data.numeric)
    for column, (name, levels) in enumerate(case.study.data.categorical.items()):
        later = case.model.predictor.scaling.table_mean[start : (start := start + len(levels) - 1)]
        shares = np.append(1 - later.sum(), later).clip(0)
        shares /= shares.sum()
        reference = ", ".join(f"{share:.0%} {level}" for level, share in zip(levels, shares, strict=True) if share)
        seen, codes = case.history.categorical[:, column] >= 0, list(range(len(levels)))
        if not len(own := case.history.categorical[seen, column]):
            yield Contribution(name, MISSING, reference, _of_a_gap(case, "categorical", column, codes) @ shares, 0)
            continue
        effects = _effects(case, "categorical", column, seen, codes)
        yield Contribution(name, levels[own[-1]], reference, float(effects @ shares), effects[own[0]])


def _effects(case: Case, field: str, column: int, seen: NDArray[np.bool_], values: list) -> NDArray[np.float64]:
    """For each of `values`, the score less the score with that value at the visits that had one."""
    table = np.tile(getattr(case.history, field), (len(values), 1, 1))
    table[:, seen, column] = np.array(values)[:, None]
    return case.score - case.scores(case.copies(len(values), **{field: np.concatenate(table)}))


def _of_a_gap(case: Case, field: str, column: int, values: list) -> NDArray[np.float64]:
    """`_effects` of an input that was never measured. Without summaries, a model takes it for the mean."""
    if not case.study.summarises:
        return np.zeros(len(values))
    visits = np.arange(len(case.history.owner))
    return _effects(case, field, column, visits == visits[-1], values)


def _scans(case: Case) -> Iterator[Contribution]:
    if count := len(case.scanned):
        fills = np.stack([np.full(count, Fill.TYPICAL_SCAN), (np.arange(count) > 0) * Fill.USUAL_COURSE])
        masked = masked_copies(case, fills, np.ones((2, *case.study.scans.shape), bool))
        value = f"{count} visits" if count > 1 else "1 visit"
        yield Contribution(SCANS, value, _TYPICAL, *case.score - case.scores(masked))
    elif case.study.scan_channels:
        yield Contribution(SCANS, MISSING, _TYPICAL, 0, 0)
