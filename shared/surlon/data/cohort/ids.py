"""Names of patients and sites that a spreadsheet has changed."""

import re
from collections.abc import Iterable
from hashlib import blake2b
from string import digits

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, quoted
from surlon.data.tables.column import Column

_WHOLE = re.compile(r"(\d+)[.,]0+")
_GROUPED = re.compile(r"\d{1,3}([,'’]\d{3})+")
_ROUNDED = re.compile(r"\d([.,]\d+)?[Ee]\+\d{2,3}|\d[.,]\d+E-\d\d")
_CUT = re.compile(r"[1-9]\d{14}0+")
"""A spreadsheet keeps 15 digits."""
_ENOUGH_TO_BE_NO_CHANCE = 6
_PADDING = re.compile(r"(?<!\d)(?<!\d[.,])0+(?=\d)")
"""Not after a decimal mark: a spreadsheet shows 1.10 as 1.1, which is not 1.01."""
_PREFIX, _PADDED = re.compile(r"[\w-]*", re.ASCII), re.compile(r"\n0\d")


def id_keys(ids: Iterable[bytes]) -> NDArray[np.uint64]:
    """A hash of each."""
    return np.frombuffer(b"".join([blake2b(each).digest()[:8] for each in ids]), "<u8").astype(np.uint64)


def without_decimals(name: str) -> str:
    """`7.0` as `7`. `7.1` and `7.10` stay apart: they may be the first and the tenth patient of site 7."""
    return match[1] if name.endswith("0") and (match := _WHOLE.fullmatch(name)) else name


def bare(name: str) -> str:
    """Without all that a spreadsheet or a typist adds and drops: leading zeros, letter case, spaces and marks."""
    if not name.isalnum():
        name = without_decimals(name.lstrip("'").replace(" ", ""))
        name = re.sub(r"\D", "", name) if _GROUPED.fullmatch(name) else name
    return (name if name.isdigit() else _PADDING.sub("", name)).lower().lstrip("0")


def refuse_rounded(column: Column, things: str) -> None:
    codes, values = column.spellings
    has_marks = any(map("".join(values).__contains__, "+.,"))
    rounded = np.array([bool(_ROUNDED.fullmatch(value)) for value in values] if has_marks else [False] * len(values))
    long = [at for at, value in enumerate(values) if len(value) > 15 and value.isdigit()]
    if len(long) >= _ENOUGH_TO_BE_NO_CHANCE and all(_CUT.fullmatch(values[at]) for at in long):
        # Serial numbers that end in 0 by design still differ in their first 15 digits, so only the longer are sure.
        rounded[long] = [len(values[at]) > 16 for at in long]
    column.refuse(
        rounded[codes],
        f"a long number that was rounded, so {things} may have merged. Export the column again, as text.",
    )


def twins(names: Iterable[str]) -> dict[str, str]:
    """For each name that differs from an earlier one only in what `bare` drops, that earlier one."""
    if _cannot_be_twins(names := list(names)):
        return {}
    first: dict[str, str] = {}
    pairs = {name: other for name in names if (other := first.setdefault(bare(name), name)) != name}
    # Among many random codes of one length, some are as alike as a01b2 and a1b02.
    return {
        name: other
        for name, other in pairs.items()
        if len(name) != len(other) or not (name + other).isalnum() or name.lower() == other.lower()
    }


def _cannot_be_twins(names: list[str]) -> bool:
    """True of most lists of ids, and quick to see: numbers after one prefix, or codes of one length and letter case."""
    prefix, one_length = "".join(names[:1]).rstrip(digits), len(set(map(len, names))) == 1
    numbers, joined = [name.removeprefix(prefix) for name in names], "".join(names)
    if not joined.isascii():
        return False
    if "".join(numbers).isdigit() and _PREFIX.fullmatch(prefix):
        return one_length or not _PADDED.search("\n".join(["", *numbers]))
    return one_length and joined.isalnum() and joined in (joined.lower(), joined.upper())


def refuse_twins(column: Column, names: Iterable[str], thing: str) -> None:
    """`names` are the column's distinct values."""
    if not (pairs := twins(name for name in names if name.lower() not in MISSING)):
        return
    codes, values = column.spellings
    others = [pairs.get(value) or pairs.get(without_decimals(value)) for value in values]
    wrong = np.zeros(len(codes), bool)
    wrong[np.unique(codes, return_index=True)[1]] = True
    column.refuse(
        wrong & np.array(list(map(bool, others)))[codes],
        lambda at: (
            f"and another row has {quoted(others[codes[at]] or '')}. If they are one {thing}, spell them alike. If "
            "not, make them differ by more than leading zeros, spaces or letter case, or list the column in [data] "
            "trusted."
        ),
    )
