"""The records of a private study, as they were approved.

Answering "my data have changed" would tell the coordinator, without noise, that a patient has come or gone. So a
private study never looks at the site's files again.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from surlon.cohort.records import LeftOut, Records
from surlon.protocol.codes import Code, Refusal
from surlon.study.schema import Study
from surlon_client.data import data_hash

_VERSION = 1
_TABLE, _SCANS = "records.npz", "scans.npy"
_COLUMNS = ("keys", "offsets", "visit_time", "numeric", "categorical", "time", "event", "held_out")


def write_snapshot(records: Records, folder: Path) -> None:
    """Without the patients' ids."""
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    has_scan = records.scan_index >= 0
    columns = {name: column for name in _COLUMNS if (column := getattr(records, name)) is not None}
    scan_index = np.where(has_scan, np.cumsum(has_scan) - 1, -1)
    np.savez(draft / _TABLE, version=_VERSION, scan_index=scan_index, left_out=records.left_out.reason, **columns)
    if records.scans is not None:
        shape = (int(has_scan.sum()), *records.scans.shape[1:])
        scans = np.lib.format.open_memmap(draft / _SCANS, "w+", records.scans.dtype, shape)
        for row, source in enumerate(records.scan_index[has_scan]):
            scans[row] = records.scans[source]
        scans.flush()
    for path in draft.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


class Snapshot:
    def __init__(self, folder: Path, approved: str) -> None:
        try:
            self.records = _read(folder)
            if data_hash(self.records) != approved:
                raise ValueError("it holds other records")
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
            raise Refusal(Code.NOT_APPROVED, f"{folder} is damaged ({error}). Approve the study again.") from error

    def require_unchanged(self, run: str) -> None:
        """Nothing can change."""


def _read(folder: Path) -> Records:
    with (folder / _TABLE).open("rb") as file, np.load(file) as stored:
        columns = dict(stored)
    if (version := columns.pop("version")) != _VERSION:
        raise ValueError(f"it has format {version}, and this surlon reads {_VERSION}")
    reason = columns.pop("left_out")
    return Records(
        patients=np.arange(len(columns["keys"])).astype(str),
        scans=np.load(folder / _SCANS, mmap_mode="r") if (folder / _SCANS).exists() else None,
        left_out=LeftOut(np.full(len(reason), ""), reason),
        **columns,
    )


def outside_bounds(study: Study, records: Records) -> Iterator[str]:
    """For the operator alone: inputs that leave their public range, which usually means another unit."""
    for name, column in zip(study.data.numeric, records.numeric.T, strict=True):
        low, high = study.privacy.bounds[name]
        if outside := np.count_nonzero((column < low) | (column > high)):
            yield (
                f"{outside} of {len(column)} values of '{name}' lie outside its public range, {low:g} to {high:g}. "
                "The guarantee holds anyway, but the model suffers if the column is in another unit."
            )
