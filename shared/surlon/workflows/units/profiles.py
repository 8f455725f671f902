"""A site's profile beside the other sites'."""

from collections.abc import Iterator

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.spelling import quoted, words
from surlon.data.cohort.records import Records
from surlon.features.site_profile import SiteProfile
from surlon.features.table import column_terms
from surlon.study.schema import Study
from surlon.workflows.units.doubt import Doubt, scale_remedy, time_column
from surlon.workflows.units.values import missing_codes

_FEWEST_PATIENTS = 5
_ODD_ONE_OUT = 1.25
"""In SDs of the other sites. A site on the side of the majority is at most 1 from them, however far off the rest is."""
_ERRORS = 3
_PLAIN_FACTOR, _ODD_FACTOR = 2, 1.5
_PLAIN_SDS, _ODD_SDS = 2.5, 1.5
_ALWAYS_PLAIN_FACTOR = 10
_PLAIN_FOR_AGES = 9
"""Hospitals for the young and for the old differ a lot, and two units of age differ by more."""
_LARGEST_SCORE = 100
"""Whole numbers up to this are often scores, doses or ages, on which a ward's patients can all sit at one end."""
_PLAIN_FOLLOW_UP, _ODD_FOLLOW_UP = 6, 3.5
_MIRRORED_GAP, _MIRROR_ERROR = 0.35, 0.1
_FEWEST_FOR_CODES = 20
_WOULD_STOP = "A real site would stop until its operator had corrected or confirmed the column."
_MAY_BE_RIGHT = "Check the column. If the site's values are right, nothing needs to change."


def profile_doubts(study: Study, own: SiteProfile, pooled: Floats) -> list[Doubt]:
    """Where a site is unlike the others. `pooled` is the total of every site's `terms`, with this site's."""
    (_, sites), (size, share), (size_sd, share_sd) = own.others(pooled)
    apart = (np.abs(own.size - size) > _ODD_ONE_OUT * size_sd) & (own.sized >= _FEWEST_PATIENTS)
    gap = np.abs(own.size - size)
    doubts = [
        doubt
        for at in np.flatnonzero(apart[:-1] & (gap[:-1] >= np.log2(_ODD_FACTOR))).tolist()
        for doubt in _of_a_size(study.data.numeric[at], own, at, size[at])
    ]
    if apart[-1] and gap[-1] >= np.log2(_ODD_FOLLOW_UP):
        doubts.append(_of_follow_up(study, own, size[-1]))

    apart = (np.abs(own.share - share) > _ODD_ONE_OUT * share_sd) & (own.known >= _FEWEST_PATIENTS)
    terms = column_terms(study)
    for at in np.flatnonzero(apart[:-1] & (2 * sites[:-1] >= sites[-1])).tolist():
        doubts += _of_two_codes(*terms[at], own, at, share[at], share_sd[at])
    if apart[-1] and _is_mirrored(own.share[-1], share[-1], own.known[-1]):
        # A centre that has only just begun has few events too, and a hospice many. But their events come early.
        plain = bool(gap[-1] < 1) and own.events_come_late
        doubts.append(_of_the_event(study, own.share[-1], share[-1], plain=plain))
    return doubts


def unlike_sites(study: Study, records: Records) -> list[str]:
    """What each site of a pooled table would find in an exact study, for the researcher who holds that table."""
    if records.site is None or study.simulation.makes_sites:
        return [f"{doubt.finding} If so, list it in [data] missing." for doubt in missing_codes(study, records)]
    sites = records.by_site()
    profiles = {name: SiteProfile.of(study, own) for name, own in sites.items()}
    pooled = np.sum([profile.terms() for profile in profiles.values()], axis=0)
    return [
        f"Site {quoted(name)}: {doubt.finding} {_WOULD_STOP if doubt.plain else _MAY_BE_RIGHT}"
        for name, own in sites.items()
        for doubt in (*missing_codes(study, own), *profile_doubts(study, profiles[name], pooled))
    ]


def _of_a_size(name: str, own: SiteProfile, at: int, others: float) -> Iterator[Doubt]:
    gap, sd, values = abs(own.size[at] - others), own.size_sd[at], own.values[:, at]
    values = values[~np.isnan(values)]
    if (values == values.round()).all() and max(np.abs(values).max(), 2**others) <= _LARGEST_SCORE:
        sd = max(sd, 1)
    error = _ERRORS * sd / np.sqrt(own.sized[at] - 1)
    if gap >= min(_ODD_SDS * sd, np.log2(_ALWAYS_PLAIN_FACTOR)) + error:
        factor = _PLAIN_FOR_AGES if "age" in words(name).split() else _PLAIN_FACTOR
        needed = max(np.log2(factor), min(_PLAIN_SDS * sd, np.log2(_ALWAYS_PLAIN_FACTOR)) + error)
        yield Doubt(
            name,
            f"'{name}' is usually about {2 ** own.size[at]:.3g} here, and {2**others:.2g} at the other sites, as if in "
            "another unit.",
            scale_remedy(name),
            plain=bool(gap >= needed),
        )


def _of_follow_up(study: Study, own: SiteProfile, others: float) -> Doubt:
    return Doubt(
        time_column(study),
        f"Four in five follow-ups end by {2 ** own.size[-1]:.3g} {study.data.time_unit} here, and by {2**others:.2g} "
        "at the other sites, as if times were in another unit.",
        "`time_unit`",
        plain=bool(abs(own.size[-1] - others) >= np.log2(_PLAIN_FOLLOW_UP) + _ERRORS / np.sqrt(own.sized[-1])),
    )


def _of_two_codes(term: str, name: str, own: SiteProfile, at: int, others: float, sd: float) -> Iterator[Doubt]:
    """Swapped codes only warn: one hospital's patients can truly be the mirror image of the others' in one trait."""
    share, remedy = own.share[at], f'`recode = {{ "{name}" = {{ … }} }}`'
    if (share > 1 >= others + sd) or (share < 1 < others - sd):
        here, there = ("1 and 2", "0 and 1") if share > 1 else ("0 and 1", "1 and 2")
        plain = own.known[at] >= _FEWEST_FOR_CODES and share % 1 > 0
        yield Doubt(name, f"'{name}' is coded {here} here, and {there} at the other sites.", remedy, bool(plain))
    elif (share > 1) == (others > 1) and _is_mirrored(share - (share > 1), others - (share > 1), own.known[at]):
        finding = f"'{term}' has a mean of {share:.2f} here, and {others:.1f} at the other sites"
        yield Doubt(name, f"{finding}, as if its codes were swapped.", remedy, plain=False)


def _of_the_event(study: Study, share: float, others: float, *, plain: bool) -> Doubt:
    name = study.data.outcome.column if study.data.outcome else study.data.event or "event"
    return Doubt(
        name,
        f"{share:.0%} of the patients have the event here, and {others:.0%} at the other sites, as if '{name}' had the "
        "codes for the event and for censoring swapped.",
        f'`recode = {{ "{name}" = {{ … }} }}`',
        plain,
    )


def _is_mirrored(share: float, others: float, patients: int) -> bool:
    """Whether `share` is far from `others`, and 1 − `share` is close."""
    error = np.sqrt(max(others * (1 - others), 0.09) / patients)
    return bool(
        abs(share - others) >= _MIRRORED_GAP + _ERRORS * error and abs(1 - share - others) <= _MIRROR_ERROR + 2 * error
    )
