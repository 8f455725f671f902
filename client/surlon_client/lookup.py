"""Finding a patient at a site by an id as someone typed it: in the exports, and in what was kept of earlier ones."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from surlon.core.errors import UserError
from surlon.core.spelling import listed
from surlon.data.cohort.ids import id_keys, without_decimals
from surlon.data.cohort.visits import open_visits
from surlon.data.tables.bids import PARTICIPANT
from surlon.data.tables.column import Column
from surlon.data.tables.findings import Findings
from surlon.data.tables.reading import read_table
from surlon.protocol.codes import Refusal
from surlon.study.data import DataSettings
from surlon.workflows.drafting.patient_ids import id_by_values
from surlon.workflows.drafting.profile import Profile
from surlon_client.data import reads_ids
from surlon_client.exclusions import Exclusions, Hashes, names_of
from surlon_client.folder import SiteFolder
from surlon_client.settings import DataSet
from surlon_client.snapshot import snapshot_keys
from surlon_client.store import Approval, Store

_WIDEST_ID = 20


@dataclass
class Found:
    typed: str
    is_excluded: bool
    keys: Hashes
    """`Records.keys` of each spelling."""
    places: list[str] = field(default_factory=list)
    data_sets: set[str] = field(default_factory=set)

    def add(self, data_set: str, place: str, keys: Hashes) -> None:
        if len(keys):
            self.keys = np.union1d(self.keys, keys)
            self.places += [] if data_set in self.data_sets else [place]
            self.data_sets.add(data_set)


def look_up(folder: SiteFolder, store: Store, ids: list[str], only: str | None, id_column: str | None) -> list[Found]:
    """Raises `UserError` unless every patient is known, in the data set `only` or else in any."""
    exports, approvals = folder.settings().data, store.approvals(ended_too=True)
    data_sets = list(dict.fromkeys([*exports, *(approval.data_set for approval in approvals)]))
    if only not in (None, *data_sets):
        raise UserError(f"--data-set: {folder.settings_file} has the data sets {listed(data_sets)}. Name one of them.")
    entries = tuple(entry for entry in Exclusions.at(folder.exclusions).entries if entry.data_set in (None, only))
    names, causes = names_of(ids), list[str]()
    excluded = Exclusions(entries=entries).lists("names", names).tolist()
    found = [Found(each, already, id_keys([each.encode()])) for each, already in zip(ids, excluded, strict=True)]
    for data_set in data_sets if only is None else [only]:
        own = [approval for approval in approvals if approval.data_set == data_set]
        if export := exports.get(data_set):
            exported = np.array(_ids_in(export, own, id_column, causes), object)
            theirs = names_of(exported)
            for each, name in zip(found, names, strict=True):
                spelled = exported[theirs == name].tolist()
                each.add(data_set, f"{export.path}, as {listed(spelled)}", id_keys(map(str.encode, spelled)))
        noted_names, noted_keys = store.register.patients(data_set)
        copies = (snapshot_keys(folder.snapshot(study)) for study in {each.study for each in own if each.is_private})
        kept = np.concatenate([noted_keys, *copies, *store.register.fingerprinted_keys(data_set)])
        for each, name in zip(found, names, strict=True):
            guessed = np.intersect1d(kept, id_keys(map(str.encode, _spellings(each.typed))))
            place = f"what this site keeps of the data set {data_set!r}"
            each.add(data_set, place, np.append(noted_keys[noted_names == name], guessed))
    if unknown := [each.typed for each in found if not (each.places or each.is_excluded)]:
        cause = (
            f"Nobody was excluded, because this site knows no patient {listed(unknown)}: not in its data, and not in "
            "its copies or caches. Give the id as the export has it."
        )
        raise UserError("\n".join([cause, *dict.fromkeys(causes)]))
    return found


def _ids_in(export: DataSet, approvals: list[Approval], id_column: str | None, causes: list[str]) -> list[str]:
    """By each id column that a study has read, or else by those that look like one. `causes` gets what failed."""
    ways = {}
    for approval in approvals:
        with suppress(Refusal):
            data = approval.approved_study().data
            ways[data.patient] = data
    ids, usable = set[str](), [data for data in ways.values() if reads_ids(data.patient, export.path)]
    try:
        titles = [id_column] if id_column else [] if usable else _likely_id_columns(export)
    except UserError as error:
        causes.append(f"{export.path} could not be searched: {error}")
        return []
    usable += [DataSettings.model_construct(patient=title, time_unit="days") for title in titles]
    if not usable:
        causes.append(f"No column of {export.path} looks like one of ids. Name it with --id-column.")
    for data in usable:
        try:
            local = export.applied_to(data)
            ids.update(open_visits(local, export.path, export, Findings(), outcomes=False, approved=True).ids)
        except UserError as error:
            causes.append(f"{export.path} could not be searched: {error}")
    return sorted(ids)


def _likely_id_columns(export: DataSet) -> list[str]:
    """Not every column, or a mistyped id could pass for known because it is someone's age."""
    if export.path.is_dir():
        return [PARTICIPANT]
    table = read_table(export.path, None, export, Findings())
    columns = [Profile(Column(table, title, np.arange(len(table)), Findings())) for title in table.cells]
    if named := [each.name for each in columns if each.rank("patient") is not None]:
        return named
    repeated = id_by_values(columns)
    return [
        each.name
        for each in columns
        if each is repeated or (each.kind == "text" and len(each.column.spellings[1]) > len(table) / 2)
    ]


def _spellings(typed: str) -> Iterator[str]:
    """A copy that 0.1.0 wrote has only a hash of the id as the export spelled it."""
    label = typed[4:] if typed.lower().startswith("sub-") else typed
    labels = {label}
    if numbered := re.fullmatch(r"(.*?)0*(\d+)", without_decimals(label)):
        start, number = numbered.groups()
        labels |= {f"{start}{number}.0", *(start + number.zfill(width) for width in range(_WIDEST_ID + 1))}
    return (prefix + case for prefix in ("", "sub-") for each in labels for case in (each, each.upper(), each.lower()))
