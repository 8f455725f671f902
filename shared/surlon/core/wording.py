"""Lists and numbers as a reader would write them."""

from collections.abc import Iterable

_MOST_PLACES = 12


def in_words(items: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def p_value_text(value: float, equals: str = "") -> str:
    """Such as "< 0.001", or "0.042" after `equals`."""
    return "< 0.001" if value < 0.001 else f"{equals}{value:.3f}"


def number_text(value: float, digits: int) -> str:
    """To `digits` significant digits, or to the whole number if that has more, and never with an exponent."""
    places = max(digits - 1 - int(f"{value:e}".partition("e")[2]), 0)
    text = f"{value:z,.{min(places, _MOST_PLACES)}f}"
    return text.rstrip("0").rstrip(".") if places else text
