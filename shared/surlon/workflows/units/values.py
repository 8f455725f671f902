"""What a site can tell from its own values alone, and so before it approves a study."""

import re
from collections.abc import Iterator

import numpy as np

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.features.site_profile import first_values, is_seen
from surlon.study.schema import Study
from surlon.workflows.units.doubt import Doubt, scale_remedy

_CODE = re.compile(r"-?(9{2,}[78]?|8{3,}|7{3,})(\.9+)?|-[1-9]")
_FEWEST_WITH_A_CODE, _FEWEST_WITHOUT = 3, 10
_LOWEST, _STEPS_BELOW = 5, 2
"""A negative code lies this many times further below the lowest few values than those lie apart."""
_MOST_CODES = 3


def missing_codes(study: Study, records: Records) -> Iterator[Doubt]:
    """Values like 999 or −9 that several patients have, far beyond all other values of the column."""
    seen = is_seen(study, records)
    values = records.numeric if seen.all() else records.numeric[seen]
    ends = np.column_stack([extreme.reduce(values, initial=np.nan) for extreme in (np.fmin, np.fmax)])
    for name, column, own in zip(study.data.numeric, records.numeric.T, ends, strict=True):
        if not any(_CODE.fullmatch(f"{end:.10g}") for end in own):
            continue
        known = seen & ~np.isnan(column)
        different = np.unique(column[known])
        codes = [*_leading_codes(different), *_leading_codes(different[::-1])]
        rest = column[known & ~np.isin(column, codes)]
        for code in dict.fromkeys(codes) if len(rest) >= _FEWEST_WITHOUT else ():
            patients = len(np.unique(records.owner[known & (column == code)]))
            if patients >= _FEWEST_WITH_A_CODE and _stands_apart(code, rest):
                yield Doubt(
                    name,
                    f"'{name}' is {code:g} for {patients:,} patients, and otherwise between {rest.min():.4g} and "
                    f"{rest.max():.4g}, as if {code:g} meant missing.",
                    f'`recode = {{ "{name}" = {{ "{code:g}" = "" }} }}`',
                    plain=True,
                )


def beyond_ranges(study: Study, records: Records) -> Iterator[Doubt]:
    """Inputs whose median is far outside the public range that a private study gives them."""
    for name, column in zip(study.data.numeric, first_values(study, records).T, strict=False):
        values = column[~np.isnan(column)]
        if name not in study.privacy.bounds or len(values) < _FEWEST_WITHOUT:
            continue
        (low, high), median = study.privacy.bounds[name], np.median(values)
        margin = (high - low) / 2
        if median > high + margin or median < low - margin or 0 < median < low / 2:
            yield Doubt(
                name,
                f"The median of '{name}' is {median:.4g}, and the study's range for it is {low:g} to {high:g}, as if "
                "it were in another unit.",
                scale_remedy(name),
                plain=True,
            )


def _leading_codes(different: Floats) -> Iterator[float]:
    for value in different[:_MOST_CODES].tolist():
        if not _CODE.fullmatch(f"{value:.10g}"):
            return
        yield value


def _stands_apart(code: float, rest: Floats) -> bool:
    """A change can be negative, and then has values near the code. So has a scale with a step at −1."""
    low, high = rest.min(), rest.max()
    if code < 0 <= low < high and low - code > _STEPS_BELOW * np.median(np.diff(np.unique(rest)[:_LOWEST])):
        return True
    return bool(max(code - high, low - code) > high - low > 0 and abs(code) > 2 * max(-low, high))
