"""The records of a private study, as they were approved.

Answering "my data have changed" would tell the coordinator, without noise, that a patient has come or gone. So a
private study never looks at the site's files again. A patient who withdraws is erased from the copy, which then still
stands for the approved records.
"""

import os
import shutil
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from surlon.core.files import drafting, locked, sync_tree
from surlon.data.cohort.records import LeftOut, Records
from surlon.protocol.codes import Code, Refusal
from surlon.survival.outcome import Outcome
from surlon_client.data import data_hash, further_outcomes
from surlon_client.exclusions import Exclusions, Hashes

_VERSION = 2
"""Version 1 is the same without competing events, entry, start and stop rows, and the two hashes."""
_TABLE, _SCANS = "records.npz", "scans.npy"
_COLUMNS = ("keys", "offsets", "visit_time", "numeric", "categorical", "time", "event", "held_out", "scan_failed")
_DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError, EOFError, BadZipFile)


def write_snapshot(records: Records, folder: Path, approved: str | None = None) -> None:
    """Of the patients' ids it holds only the hashes that set their roles.

    `approved` is the hash of the records that it stands for, if patients have withdrawn from those.
    """
    has_scan = records.scan_index >= 0
    scan_index = np.where(has_scan, np.cumsum(has_scan) - 1, -1)
    descriptors = None if records.descriptors is None else records.descriptors[records.scan_index[has_scan]]
    with drafting(folder) as draft:
        _write_table(draft / _TABLE, records, approved, scan_index, descriptors)
        if (scans := records.scans) is not None:
            # Not through a memory map, which on a full disk kills the process.
            with (draft / _SCANS).open("wb") as file:
                header = {"descr": scans.dtype.str, "fortran_order": False}
                np.lib.format.write_array_header_1_0(file, header | {"shape": (int(has_scan.sum()), *scans.shape[1:])})
                file.writelines(scans[row].tobytes() for row in records.scan_index[has_scan])


def read_snapshot(folder: Path, approved: str) -> Records:
    try:
        folder.stat()
        with locked(folder):
            return _checked(*_read(folder), approved)
    except (OSError, *_DAMAGE) as error:
        raise Refusal(Code.NOT_APPROVED, f"{folder} is damaged ({error}). Approve the study again.") from error


def snapshot_keys(folder: Path) -> Hashes:
    """Of its patients; none if it is missing or damaged."""
    try:
        return _read(folder)[0].keys
    except _DAMAGE:
        return np.empty(0, np.uint64)


def erase_from_snapshot(folder: Path, approved: str, exclusions: Exclusions) -> None:
    """The copy is whole at every moment: its table is replaced first, and then the scans are overwritten in place."""
    if not folder.is_dir():
        return
    with locked(folder):
        try:
            records, hashes = _read(folder)
            if (gone := exclusions.lists("keys", records.keys)).any():
                records = _checked(records, hashes, approved).without(gone)
        except _DAMAGE:
            # No study can use it, and the patient cannot be found in it.
            shutil.rmtree(folder)
            return
        if gone.any():
            if records.descriptors is not None:
                records.descriptors[_unused(records.descriptors, records)] = 0
            _write_table(draft := folder / f"new-{_TABLE}", records, approved, records.scan_index, records.descriptors)
            sync_tree(draft)
            draft.replace(folder / _TABLE)
            sync_tree(folder)
        if isinstance(scans := records.scans, np.memmap):
            with (folder / _SCANS).open("r+b") as file:
                for row in _unused(scans, records):
                    os.pwrite(file.fileno(), bytes(scans[row].nbytes), scans.offset + row * scans[row].nbytes)
                os.fsync(file.fileno())


def _unused(by_scan: NDArray[np.float32], records: Records) -> list[int]:
    return sorted(set(range(len(by_scan))).difference(records.scan_index.tolist()))


def _write_table(
    path: Path,
    records: Records,
    approved: str | None,
    scan_index: NDArray[np.int64],
    descriptors: NDArray[np.float32] | None,
) -> None:
    columns = {name: getattr(records, name) for name in _COLUMNS} | further_outcomes(records)
    columns |= {"scan_index": scan_index, "descriptors": descriptors, "left_out": records.left_out.reason}
    columns["hashes"] = approved and np.array([approved, data_hash(records)])
    present: dict[str, Any] = {name: column for name, column in columns.items() if column is not None}
    np.savez(path, version=_VERSION, **present)


def _checked(records: Records, hashes: dict[str, str], approved: str) -> Records:
    if data_hash(records) != hashes.get(approved, approved):
        raise ValueError("it holds other records")
    return records


def _read(folder: Path) -> tuple[Records, dict[str, str]]:
    """With the hash that it must have now, under the one that was approved."""
    with (folder / _TABLE).open("rb") as file, np.load(file) as stored:
        columns = dict(stored)
    if (version := columns.pop("version")) not in (1, _VERSION):
        raise ValueError(f"it has format {version}, and this surlon reads up to {_VERSION}")
    reason, hashes = columns.pop("left_out"), dict([columns.pop("hashes").tolist()]) if "hashes" in columns else {}
    rows = {name.removeprefix("row_"): columns.pop(name) for name in list(columns) if name.startswith("row_")}
    records = Records(
        episodes=Outcome(**rows) if rows else None,
        patients=np.arange(len(columns["keys"])).astype(str),
        scans=np.load(folder / _SCANS, mmap_mode="r") if (folder / _SCANS).exists() else None,
        left_out=LeftOut(np.full(len(reason), ""), reason),
        **columns,
    )
    return records, hashes
