"""When two spellings mean the same column or the same value."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "nan", "nat", "null", "none", "nil", "missing", "unknown", "<na>", "\\n"}
    | {"#n/a", "#na", "#nv", "#null!", "-", "--", "---", "–", "—", ".", "?"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#wert!", "#zahl!", "#bezug!"}
)
"""Spellings of a missing value, after `value_key`. A category that the study lists is never missing."""

_DECIMAL = re.compile(r"(-?\d+)[.,](\d*?)0*")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_LONGEST_QUOTE = 60


def tidy(text: str) -> str:
    """Without stray spaces and invisible marks, and with one encoding of each accent."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def all_tidy(texts: list[str]) -> list[str]:
    """`tidy` of each. One look at them all is enough for most ids and codes."""
    joined = "".join(texts)
    return texts if joined.isascii() and joined.isprintable() and " " not in joined else list(map(tidy, texts))


def narrow(text: str) -> str:
    """The wide letters and digits of Japanese, Chinese and Korean keyboards as ASCII."""
    return text if text.isascii() else text.translate(_FULL_WIDTH)


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`DX.bl`, `dx_bl` and ` DX bl` are one column."""
    return re.sub(r"[ ._-]", "_", narrow(tidy(name)).casefold())


def words(name: str) -> str:
    """`VisitDate` and `visit_date` as `visit date`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def plain_number(text: str) -> str:
    """`1.0` as `1` and `0,50` as `0.5`. Leading zeros stay, because codes have them."""
    if match := _DECIMAL.fullmatch(text):
        return f"{match[1]}.{match[2]}" if match[2] else match[1]
    return text


def value_key(value: str) -> str:
    """Letter case, spaces and trailing decimal zeros do not tell values apart."""
    return plain_number(narrow(tidy(value)).casefold().replace("−", "-"))


def quoted(value: str) -> str:
    """A cell for a message: short, and with control characters spelled out."""
    return repr(value if len(value) <= _LONGEST_QUOTE else value[:_LONGEST_QUOTE] + "…")


def listed(values: Iterable[str], most: int = 12) -> str:
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + more


def nearest(name: str, known: Iterable[str]) -> str | None:
    spellings = {column_key(other): other for other in known}
    close = get_close_matches(column_key(name), spellings, n=1)
    return spellings[close[0]] if close else None
