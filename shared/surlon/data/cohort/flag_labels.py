"""Whether the value labels of a 0/1 column confirm that 1 is the event."""

import re
from collections.abc import Collection

from surlon.core.spelling import quoted, words
from surlon.data.tables.column import Column
from surlon.study.data import CENSORED_CODES, EVENT_CODES

_EVENT = re.compile(
    r"yes|true|ja|oui|s[iíì]|sim|dead|died|deceased|(all cause )?death|(had )?(the )?event( occurred| observed)?"
    r"|fail(ed|ure)|relapsed?|recur(red|rence)|progress(ed|ion)|conver(ted|sion)"
    r"|tod|tot|(ver|ge)storben|ereignis|d[ée]c[ée]d[ée]e?|d[ée]c[èe]s|mort[oae]?|muert[oae]|fallecid[oa]|overleden"
)
_NO_EVENT = re.compile(r"censor|alive|living|surviv|free\b|^(not?|none|false|without)\b")


def misleading_label(column: Column, understood: Collection[str] = (*EVENT_CODES, *CENSORED_CODES)) -> str | None:
    """The start of a message, unless the column has no labels on 0 and 1, or they plainly make 1 the event."""
    zero, one = (column.labels.get(code, "") for code in "01")
    # A cell that shows an `understood` word, such as yes, is read by it, whatever its code.
    by_word = {label for label in (zero, one) if label in column.aliases and label in understood}
    if by_word >= {zero, one} - {""}:
        return None
    names_column = words(one) == words(column.name) and not _NO_EVENT.search(words(one))
    if one and not (_EVENT.fullmatch(words(one)) or names_column):
        code = "1"
    elif _EVENT.fullmatch(words(zero)) or not (one or _NO_EVENT.search(words(zero))):
        code = "0"
    else:
        return None
    return (
        f"{column.table.name}: {code} in '{column.name}' is labelled {quoted(column.labels[code])}, so "
        f"{'it' if code == '1' else '1'} may not be the event."
    )
