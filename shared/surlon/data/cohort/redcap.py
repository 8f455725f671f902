"""The columns that REDCap adds to an export, with raw headers or with labels."""

import re
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from surlon.core.spelling import column_key
from surlon.data.tables.table import Table

EVENT = ("redcap_event_name", "Event Name")
INSTRUMENT = ("redcap_repeat_instrument", "Repeat Instrument")
INSTANCE = ("redcap_repeat_instance", "Repeat Instance")
ROW_LABELS = (*EVENT, *INSTRUMENT, *INSTANCE)
SITE = ("redcap_data_access_group", "Data Access Group")

UNCHECKED = ("0", "unchecked", "false")

_BOOKKEEPING = re.compile(r"(redcap_)?survey_(identifier|timestamp).*|.+_(complete|timestamp)|complete\?.*")
_CHECKBOX = re.compile(r".+___\w+|.*\(choice=.*\)", re.DOTALL)


def title_in(table: Table, titles: tuple[str, str]) -> str | None:
    """The raw title or the label, whichever was read. Another table's `event_name` may mean anything."""
    raw, label = titles
    if raw in table.cells:
        return raw
    return label if label in table.cells and label in (title.replace(".", " ") for title in table.header) else None


def is_bookkeeping(title: str) -> bool:
    """Whether a column of an export describes its rows and forms, and not the patient."""
    key = column_key(title)
    return key in map(column_key, ROW_LABELS) or bool(_BOOKKEEPING.fullmatch(key))


def is_checkbox(title: str) -> bool:
    """An unchecked box is exported as 0 even where nobody opened its form, so it contradicts no checked one."""
    return bool(_CHECKBOX.fullmatch(title))


def without_absent_boxes(table: Table, read: Callable[[list[str]], Table]) -> Table:
    """Blanks an unchecked box in the rows that lack its form. Each form ends in its status, which is blank there."""
    keys, statuses = list(map(column_key, table.header)), {}
    for name in filter(is_checkbox, table.cells):
        after = table.header[keys.index(column_key(name)) :]
        if status := next((title for title in after if column_key(title).endswith("_complete")), None):
            statuses[name] = status
    if not statuses:
        return table
    forms, cells = read([*table.cells, *dict.fromkeys(statuses.values())]), dict(table.cells)
    for name, status in statuses.items():
        absent = pc.equal(pc.utf8_trim_whitespace(forms.text(status).fill_null("")), "")
        unchecked = pc.is_in(pc.utf8_lower(table.text(name)), pa.array(UNCHECKED))
        cells[name] = pc.if_else(pc.and_(absent, unchecked), None, cells[name])
    return replace(table, cells=cells)
