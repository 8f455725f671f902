"""Sharing one table's patients out among simulated sites."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.data.cohort.records import Reason, Records
from surlon.data.cohort.roles import Purpose, uniform
from surlon.study.schema import Study

_OVERLAP = 0.25


def skewed_sites(trait: NDArray[np.float64], shares: Sequence[float], luck: NDArray[np.float64]) -> NDArray[np.int64]:
    """Sites of the given sizes, ordered by `trait`. `luck`, uniform on [0, 1), makes neighbouring sites overlap."""
    by_luck = np.argsort(luck, kind="stable")
    place = _rank(_rank(trait, by_luck) + _OVERLAP * luck, by_luck)
    return np.searchsorted(np.cumsum(shares)[:-1] / np.sum(shares), place, side="right")


def _rank(values: NDArray[np.float64], by_luck: NDArray[np.intp]) -> NDArray[np.float64]:
    """From 0 to 1. Ties are in the order of `by_luck`."""
    ranks = np.empty(len(values))
    ranks[by_luck[np.argsort(values[by_luck], kind="stable")]] = np.arange(len(values))
    return (ranks + 0.5) / len(values)


def partition(records: Records, study: Study) -> dict[str, Records]:
    """By `[data] site` if there is one, and otherwise as `[simulation]` says.

    For the partition by scanner, the records were read with the scanner in the site's place.
    """
    if not len(records):
        counts = enumerate(np.bincount(records.left_out.reason))
        why = ", ".join(f"{Reason(reason).text}: {count:,}" for reason, count in counts if count)
        raise UserError(f"Every patient is left out ({why}). Check [data] include, origin and the outcome's settings.")
    sites, kind = study.simulation.sites, study.simulation.partition
    if records.site is not None and not study.simulation.makes_sites:
        return records.by_site()
    luck = uniform(records.keys, study.seed, Purpose.SITE)
    time, event = records.outcome
    trait = {"follow_up": time, "risk": np.where(event, -time, -np.inf)}.get(kind, luck)
    if kind == "scanner" and records.site is not None:
        trait = np.unique(records.site.astype(str), return_inverse=True)[1].astype(np.float64)
    site = skewed_sites(trait, [1 / (1 + n) if kind == "size" else 1 for n in range(sites)], luck)
    return records.by_site(np.array([f"site {n + 1:0{len(str(sites))}}" for n in range(sites)], object)[site])
