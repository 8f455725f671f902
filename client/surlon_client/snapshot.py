"""The records of a private study, as they were approved.

Answering "my data have changed" would tell the coordinator, without noise, that a patient has come or gone. So a
private study never looks at the site's files again.
"""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from surlon.core.files import drafting
from surlon.data.cohort.records import LeftOut, Records
from surlon.protocol.codes import Code, Refusal
from surlon.survival.outcome import Outcome
from surlon_client.data import data_hash, further_outcomes

_VERSION = 2
"""Version 1 is the same without competing events, entry, and start and stop rows."""
_TABLE, _SCANS = "records.npz", "scans.npy"
_COLUMNS = ("keys", "offsets", "visit_time", "numeric", "categorical", "time", "event", "held_out", "scan_failed")


def write_snapshot(records: Records, folder: Path) -> None:
    """Of the patients' ids it holds only the hashes that set their roles."""
    has_scan = records.scan_index >= 0
    columns = {name: column for name in _COLUMNS if (column := getattr(records, name)) is not None}
    columns |= further_outcomes(records)
    scan_index = np.where(has_scan, np.cumsum(has_scan) - 1, -1)
    if records.descriptors is not None:
        columns["descriptors"] = records.descriptors[records.scan_index[has_scan]]
    with drafting(folder) as draft:
        np.savez(draft / _TABLE, version=_VERSION, scan_index=scan_index, left_out=records.left_out.reason, **columns)
        if (scans := records.scans) is not None:
            # Not through a memory map, which on a full disk kills the process.
            with (draft / _SCANS).open("wb") as file:
                header = {"descr": scans.dtype.str, "fortran_order": False}
                np.lib.format.write_array_header_1_0(file, header | {"shape": (int(has_scan.sum()), *scans.shape[1:])})
                file.writelines(scans[row].tobytes() for row in records.scan_index[has_scan])


def read_snapshot(folder: Path, approved: str) -> Records:
    try:
        records = _read(folder)
        if data_hash(records) != approved:
            raise ValueError("it holds other records")
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise Refusal(Code.NOT_APPROVED, f"{folder} is damaged ({error}). Approve the study again.") from error
    return records


def _read(folder: Path) -> Records:
    with (folder / _TABLE).open("rb") as file, np.load(file) as stored:
        columns = dict(stored)
    if (version := columns.pop("version")) not in (1, _VERSION):
        raise ValueError(f"it has format {version}, and this surlon reads up to {_VERSION}")
    reason = columns.pop("left_out")
    rows = {name.removeprefix("row_"): columns.pop(name) for name in list(columns) if name.startswith("row_")}
    return Records(
        episodes=Outcome(**rows) if rows else None,
        patients=np.arange(len(columns["keys"])).astype(str),
        scans=np.load(folder / _SCANS, mmap_mode="r") if (folder / _SCANS).exists() else None,
        left_out=LeftOut(np.full(len(reason), ""), reason),
        **columns,
    )
