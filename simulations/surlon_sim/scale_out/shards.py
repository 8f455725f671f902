"""Records in Ray's object store, so that workers need none of the study's files."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import ray

from surlon.data.cohort.records import Records
from surlon.data.scans.cache import ScanCache
from surlon.survival.outcome import Outcome


@dataclass(frozen=True)
class Shard:
    """Small to send. A node fetches the contents once, and its workers share one copy of the scans."""

    table: "ray.ObjectRef[Records]"
    scans: "ray.ObjectRef[np.ndarray] | None"

    @classmethod
    def of(cls, records: Records) -> Self:
        """With the scans of these patients only, although a subset of a cohort shares the array of all."""
        scanned = records.scan_index >= 0
        rows, renumbered = np.unique(records.scan_index[scanned], return_inverse=True)
        index = records.scan_index.copy()
        index[scanned] = renumbered
        descriptors = None if records.descriptors is None else records.descriptors[rows]
        table = ray.put(replace(records, scans=None, scan_index=index, descriptors=descriptors))
        if records.scans is None:
            return cls(table, None)
        if len(rows) in (0, len(records.scans)):
            return cls(table, ray.put(np.asarray(records.scans[: len(rows)])))
        # Gathered on disk, because a site's scans need not fit in memory.
        with ScanCache().scratch_file() as file:
            own = np.memmap(file, records.scans.dtype, "w+", shape=(len(rows), *records.scans.shape[1:]))
            # With the default mode, NumPy would buffer the whole result.
            np.take(records.scans, rows, axis=0, out=own, mode="clip")
            return cls(table, ray.put(np.asarray(own)))

    def open(self) -> Records:
        table = ray.get(self.table)
        # Arrays in the store are read-only, which torch does not support. Scans are always copied before use.
        writable: dict[str, Any] = {
            name: deepcopy(value) for name, value in vars(table).items() if isinstance(value, np.ndarray | Outcome)
        }
        return replace(table, **writable, scans=None if self.scans is None else ray.get(self.scans))
