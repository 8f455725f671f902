"""Dates that a statistics package or a spreadsheet wrote as numbers."""

from datetime import date

import numpy as np

from surlon.core.arrays import Floats

_SECOND = 1 / 86_400
_COUNTS = {
    "a spreadsheet's number for a date": ("1899-12-30", 1),
    "days since 1960, as SAS and Stata count dates": ("1960-01-01", 1),
    "days since 1970, as R counts dates": ("1970-01-01", 1),
    "days since 1904, as older Mac spreadsheets count dates": ("1904-01-01", 1),
    "seconds since 1582, as SPSS counts dates": ("1582-10-14", _SECOND),
    "seconds since 1970, as Unix counts dates": ("1970-01-01", _SECOND),
    "seconds since 1960, as SAS counts times": ("1960-01-01", _SECOND),
    "milliseconds since 1970": ("1970-01-01", _SECOND / 1000),
    "milliseconds since 1960, as Stata counts times": ("1960-01-01", _SECOND / 1000),
    "nanoseconds since 1970, as pandas counts times": ("1970-01-01", _SECOND / 1e9),
}
_NEARLY_ALL = 0.9
_SAMPLE = 2000


def day(text: str) -> float:
    """Days since 1970."""
    return float(np.datetime64(text, "D").astype(np.int64))


def today() -> float:
    """Only for what is refused or noted. No value that is read depends on it."""
    return day(date.today().isoformat())


def seeming_dates(
    values: Floats,
    earliest: Floats | float,
    latest: Floats | float,
    *,
    in_days: bool = True,
    latest_first: bool = False,
) -> str:
    """What the numbers seem to be, with the first as a date, or "". A date lies from `earliest` to `latest`.

    Without `in_days`, counts of days are passed over. Of the counts that fit, the two with the earliest dates are
    named, or with `latest_first` the two with the latest.
    """
    known = np.flatnonzero(~np.isnan(values))
    known = known[:: len(known) // _SAMPLE + 1]
    values, earliest, latest = (each[known] for each in np.broadcast_arrays(values, earliest, latest))
    if not len(values):
        return ""
    if np.all((values // 100 >= 1900) & (values // 100 < 2100) & np.isin(values % 100, np.arange(1, 13))):
        return "a year and a month in one number"
    fitting = []
    for meaning, (start, step) in _COUNTS.items():
        days = day(start) + values * step
        fits = ~(days < earliest) & (days <= latest)
        # In seconds, any small number is a moment of the first day.
        if (in_days or step < 1) and fits.mean() >= _NEARLY_ALL and np.median(np.abs(values)) * step > 365:
            example = f"{values[fits][0]:.0f} is {np.datetime64(int(days[fits][0]), 'D')}"
            fitting.append((np.median(days), f"{meaning} ({example})"))
    return ", or ".join(text for _, text in sorted(fitting, reverse=latest_first)[:2])
