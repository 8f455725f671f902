"""The records that an approval would cover."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace

from surlon.core.terminal import Watcher
from surlon.data.cohort.reading import Reading
from surlon.data.cohort.records import Records
from surlon.protocol.codes import Refusal
from surlon.service.database import databases_in
from surlon.study.hashing import study_hash
from surlon.study.schema import Study
from surlon_client.data import data_hash, pinned_hash, reading_of, without_cover
from surlon_client.folder import SiteFolder
from surlon_client.ledger import Ledger
from surlon_client.settings import DataSet
from surlon_client.snapshot import read_snapshot
from surlon_client.store import Store


@dataclass(frozen=True)
class Proposal:
    records: Records
    taking_part: Records
    """Without those whom an exact study sets aside."""
    reading: Reading | None
    """None if the records are the study's copy."""
    held: str
    """The records' own hash."""
    pinned: str
    """The hash that the approval, its runs and its charge go by."""


def propose(folder: SiteFolder, study: Study, name: str, data_set: DataSet, watch: Watcher) -> Proposal:
    """A private study that has spent is renewed on its copy, whatever has become of the export."""
    if not study.is_private:
        records = (reading := reading_of(study, data_set, watch)).checked()
        return Proposal(
            records, without_cover(records, data_set), reading, data_hash(records), pinned_hash(records, data_set)
        )
    hashed = study_hash(study)
    with databases_in(folder.state), closing(Store(folder.database)) as store, closing(Ledger(folder.ledger)) as ledger:
        earlier = [each for each in store.approvals(ended_too=True) if each.study == hashed]
        has_spent = any(charge.study == hashed for charge in ledger.charges())
    if has_spent and earlier and (last := earlier[-1]).data_set == name:
        with suppress(Refusal):
            records = replace(read_snapshot(folder.snapshot(hashed), last.data), scan_method=last.scan_method)
            return Proposal(records, records, None, data_hash(records), last.data)
    if earlier and study.data.images:
        # Its budget is spent on the scans as they were prepared when it was first approved.
        study = earlier[0].as_it_was_read(study).with_scans_found(earlier[0].scan_method)
    records = (reading := reading_of(study, data_set, watch)).checked()
    held = data_hash(records)
    approved = [copy.approved for copy in data_set.exclusions().copies_holding(held) if copy.study == hashed]
    return Proposal(records, records, reading, held, approved[-1] if approved else held)
