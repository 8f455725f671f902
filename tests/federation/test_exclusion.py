"""A patient withdraws consent."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from federation import toy
from formats.test_stored import STORED, TERMS, ask_life_table
from surlon.core.errors import UserError
from surlon.data.cohort.ids import id_keys
from surlon.data.cohort.roles import Selection
from surlon.data.scans.cache import ScanCache
from surlon.data.scans.preparing import prepare_scans
from surlon.features.moments import InputSums
from surlon.protocol.codes import Code
from surlon.protocol.messages import Header, Request, Terms
from surlon.protocol.roster import roster_hash
from surlon.questions.follow_up import CountCohort, LifeTable
from surlon.study.hashing import settings_digest, study_hash
from surlon_client import approve, withdraw
from surlon_client.commands.consent import app
from surlon_client.data import data_hash, reading_of
from surlon_client.erasure import apply_exclusions, naming, rebuild_copy
from surlon_client.exclusion import exclude
from surlon_client.exclusions import Exclusions, names_of
from surlon_client.folder import SiteFolder
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.ledger import Ledger
from surlon_client.metrics import SiteMetrics
from surlon_client.snapshot import erase_from_snapshot, read_snapshot, write_snapshot
from surlon_client.store import Store
from surlon_sim.loopback import LoopbackFederation, edit_toml

EXACT = toy.study(model={"kind": "cox"})
PRIVATE = EXACT.with_settings(privacy={"epsilon": 3, "expected_patients": 600})
GONE, AGE = "0041207", 61.23456789
TRAIN = Selection(role="train")


class Site:
    """One real site with 200 patients, and its running node."""

    def __init__(self, root):
        self.root, self.table = root, root / "visits.csv"
        self.ids = [f"{41200 + index:07}" for index in range(200)]
        self.write(self.ids)
        federation = LoopbackFederation(root, {"north": self.table})
        self.folder, self.roster = federation.sites["north"], roster_hash(federation.server.federation().sites)
        edit_toml(self.folder.settings_file, policy={"require_secure_aggregation": False})
        self.hospital = Hospital(self.folder, SiteMetrics())

    def write(self, ids, table=None):
        rows = (f"{each},{2 + int(each[-3:]) % 5},{int(each[-1]) % 2},{self.age(each)}\n" for each in ids)
        (table or self.table).write_text("id,time,event,age\n" + "".join(rows))

    def age(self, patient):
        return AGE if patient == GONE else 50 + int(patient[-3:]) % 30

    def approve(self, study, **options):
        approve(self.folder.path, study, lambda _: True, trust_coordinator=True, **options)

    def exclude(self, *patients, **options):
        return exclude(self.folder.path, patients, lambda _: True, **options)

    def ask(self, study, question, number=0, run="a"):
        terms = Terms(study=study_hash(study), roster=self.roster, run=(run * 32)[:32])
        if question is None:
            return Gate(self.hospital).handle(
                Request(Header(terms=terms, kind="greet"), settings_digest(study)).fields()
            )
        header = Header(terms=terms, kind="question", question=type(question).__name__, number=number)
        return Gate(self.hospital).handle(Request(header, *question.pack()).fields())

    def in_memory(self, study):
        return self.hospital._warm[study_hash(study)].admission.workspace.records

    def read(self, study=EXACT, data_set="main"):
        return reading_of(study, self.folder.settings().data[data_set]).checked().patients.tolist()

    def stored(self):
        files = (path for path in self.folder.path.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {path: path.read_bytes() for path in files}

    def holding(self, *traces):
        return [path.name for path, content in self.stored().items() if any(each in content for each in traces)]


def traces_of(patient):
    hashes = np.append(id_keys([patient.encode()]), names_of([patient]))
    return patient.lstrip("0").encode(), *(
        each.to_bytes(8, order) for each in hashes.tolist() for order in ("big", "little")
    )


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("SURLON_CACHE", str(tmp_path / "cache"))
    found = Site(tmp_path)
    yield found
    found.hospital.shut_down()


def test_a_private_run_goes_on_without_the_patient_and_nothing_shows(site):
    site.approve(PRIVATE)
    first, greeting = site.ask(PRIVATE, CountCohort()), site.ask(PRIVATE, None)
    assert site.holding(np.float64(AGE).tobytes()) == ["records.npz"]
    assert "goes on without them at no new charge" in site.exclude(GONE)
    assert (site.ask(PRIVATE, None), site.ask(PRIVATE, CountCohort())) == (greeting, first)
    assert site.ask(PRIVATE, LifeTable(selection=TRAIN), 1).code is Code.OK
    assert len(site.in_memory(PRIVATE)) == 199 and AGE not in site.in_memory(PRIVATE).numeric
    assert site.holding(np.float64(AGE).tobytes(), *traces_of(GONE)) == []
    with closing(Ledger(site.folder.ledger)) as ledger:
        assert [(charge.epsilon, charge.answered) for charge in ledger.charges()] == [(3, 2)]


@pytest.mark.parametrize("withdrawn", [False, True], ids=["renewed", "withdrawn"])
def test_a_private_study_that_has_spent_can_be_approved_again(site, withdrawn):
    site.approve(PRIVATE)
    site.ask(PRIVATE, CountCohort())
    site.exclude(GONE)
    if withdrawn:
        withdraw(site.folder.path, PRIVATE)
    site.approve(PRIVATE)
    assert site.ask(PRIVATE, LifeTable(selection=TRAIN), run="b").code is Code.OK
    assert len(site.in_memory(PRIVATE)) == 199


def test_an_exact_run_ends_and_the_next_needs_no_approval_even_on_an_export_without_the_patient(site):
    site.approve(EXACT)
    sums = InputSums(selection=TRAIN, columns=np.ones(1, bool))
    assert site.ask(EXACT, sums).code is Code.OK
    assert site.holding(*traces_of(GONE)) == ["site.sqlite"]
    report = site.exclude(GONE)
    assert "19 other patients" in report and "now with 180 patients" in report and "a" * 12 in report
    assert site.holding(*traces_of(GONE)) == []
    site.hospital.drop_stale()
    assert not site.hospital._warm
    assert [site.ask(EXACT, sums, number).code for number in (0, 1)] == [Code.CLOSED] * 2
    site.write([each for each in site.ids if each != GONE])
    assert site.ask(EXACT, sums, run="b").code is Code.OK
    assert len(site.in_memory(EXACT)) == 180


def test_an_answer_that_is_being_computed_is_dropped(site, toy_questions, monkeypatch):
    site.approve(EXACT)
    monkeypatch.setattr(toy.Scaled, "compute", lambda *_: np.ones(1) * bool(site.exclude(GONE)))
    assert site.ask(EXACT, toy.Scaled(values=np.ones(1))).code is Code.NOT_APPROVED


def test_an_exclusion_does_not_approve_other_changes_of_the_export(site):
    site.approve(EXACT)
    site.write(site.ids[:150])
    assert "Approve it again" in site.exclude(GONE)
    assert site.ask(EXACT, CountCohort()).code is Code.DATA_CHANGED


@pytest.mark.parametrize("typed", [GONE, "41207", " sub-41207", "41207.0"])
@pytest.mark.parametrize("exported", [GONE, "41207", "sub-0041207"])
def test_the_patient_stays_out_of_later_exports_however_the_id_is_spelled(site, typed, exported):
    site.exclude(typed, id_column="id")
    site.write([*site.ids[:7], exported, *site.ids[8:]])
    assert sorted(site.read()) == site.ids[:7] + site.ids[8:]


def test_the_patient_is_not_even_counted_as_left_out_of_a_second_table(site):
    (patients := site.root / "patients.csv").write_text("id,sex\n" + "".join(f"{each},f\n" for each in site.ids))
    edit_toml(site.folder.settings_file, data={"main": {"path": str(site.table), "patients": str(patients)}})
    site.exclude(GONE, id_column="id")
    records = reading_of(EXACT, site.folder.settings().data["main"]).checked()
    assert (len(records), len(records.left_out), records.notes) == (199, 0, ())


@pytest.mark.parametrize(("only", "other"), [(None, 199), ("main", 200)])
def test_every_data_set_unless_one_is_named(site, only, other):
    site.write(site.ids, second := site.root / "second.csv")
    edit_toml(site.folder.settings_file, data={"main": {"path": str(site.table)}, "other": {"path": str(second)}})
    site.approve(PRIVATE, data_set="other")
    site.exclude(GONE, data_set=only, id_column="id")
    assert site.ask(PRIVATE, CountCohort()).code is Code.OK
    assert (len(site.read()), len(site.read(data_set="other")), len(site.in_memory(PRIVATE))) == (199, other, other)


@pytest.mark.parametrize(
    ("patients", "options", "cause"),
    [
        ((GONE, "99"), {}, "knows no patient '99'"),
        ((GONE, " "), {}, "cannot be blank"),
        ((GONE,), {"data_set": "mian"}, "has the data sets 'main'"),
        (("99",), {"id_column": "ID2"}, "has no column 'ID2'"),
    ],
)
def test_bad_input_changes_nothing(site, patients, options, cause):
    site.approve(PRIVATE)
    before = site.stored()
    with pytest.raises(UserError, match=cause):
        site.exclude(*patients, **options)
    assert exclude(site.folder.path, GONE, lambda _: False) is None
    assert site.stored() == before


def test_an_id_column_with_an_unusual_name_is_found_by_its_text_or_asked_for(site):
    site.table.write_text("zz,age\n1,61\n2,62\n3,62\n")
    with pytest.raises(UserError, match="--id-column"):
        site.exclude("61")
    site.exclude("1", id_column="zz")
    site.table.write_text("zz,age\nab1,61\nab2,62\nab3,62\n")
    assert site.exclude("AB2")


def test_the_command_needs_no_study_and_asks_no_script(site):
    result = CliRunner().invoke(app, [str(site.folder.path), "41207"])
    assert f"as '{GONE}'" in result.output and "Excluded from every data set" in result.output
    line = json.loads(site.folder.audit.path.read_text().splitlines()[-1])
    assert (line["event"], len(line["patients"])) == ("excluded", 1)
    assert site.holding(*traces_of(GONE)) == []


def test_a_study_without_ids_is_withdrawn_and_refused(site):
    site.approve(anonymous := PRIVATE.with_settings(data={"patient": None}))
    assert "is withdrawn, because it reads no ids" in site.exclude(GONE, id_column="id")
    assert site.holding(np.float64(AGE).tobytes()) == []
    with pytest.raises(UserError, match=r"set \[data\] patient"):
        site.approve(anonymous)


def test_scans_leave_the_cache_under_every_setting_and_the_copy_although_the_export_has_lost_them(site, monkeypatch):
    monkeypatch.setattr("surlon.data.scans.series._SMALL_ARRAY_BYTES", 0)
    site.write(ids := site.ids[:20])
    for each in ids:
        np.save(site.root / f"{each}.npy", np.random.default_rng(int(each)).random((8, 8)))
    studies = [PRIVATE.with_settings(data={"image": "{id}.npy"}, scans={"size": [size, size]}) for size in (8, 16)]
    site.approve(studies[0])
    site.read(studies[1])
    (ScanCache().folder / ("0" * 32)).write_bytes(b"an entry of 0.1.0")
    records = reading_of(studies[0], site.folder.settings().data["main"]).checked()
    scan, entries = records.scans[7].tobytes(), len(list(ScanCache().folder.iterdir()))
    assert (site.holding(scan), entries) == (["scans.npy"], 41)
    site.write(ids[:7] + ids[8:])
    (site.root / f"{GONE}.npy").unlink()
    site.exclude("41207")
    assert site.holding(scan) == []
    site.write(ids)
    site.read(studies[1])
    kept = [path.read_bytes() for path in ScanCache().folder.iterdir()]
    assert len(kept) == 38 and not any(scan in each for each in kept)
    assert site.ask(studies[0], CountCohort()).code is Code.OK
    rest = site.in_memory(studies[0])
    np.testing.assert_array_equal(rest.scans[rest.scan_index], np.delete(records.scans, 7, 0))


def test_an_approval_that_was_reading_meanwhile_leaves_nothing_behind(site, monkeypatch):
    monkeypatch.setattr("surlon.data.scans.series._SMALL_ARRAY_BYTES", 0)
    site.write(ids := site.ids[:20])
    for each in ids:
        np.save(site.root / f"{each}.npy", np.random.default_rng(int(each)).random((8, 8)))

    def excluding(*arguments):
        site.exclude(GONE, id_column="id")
        return prepare_scans(*arguments)

    monkeypatch.setattr("surlon.data.cohort.scan_files.prepare_scans", excluding)
    with pytest.raises(UserError, match="excluded meanwhile"):
        site.approve(PRIVATE.with_settings(data={"image": "{id}.npy"}, scans={"size": [8, 8]}))
    assert (len(list(ScanCache().folder.iterdir())), site.holding(*traces_of(GONE))) == (19, [])


def test_a_copy_loses_the_descriptors_too(site):
    records = reading_of(PRIVATE, site.folder.settings().data["main"]).checked()
    described = np.random.default_rng(0).random((200, 6), np.float32)
    records = replace(records, scan_index=np.arange(200), descriptors=described)
    write_snapshot(records, copy := site.root / "copy")
    site.exclude(GONE, id_column="id")
    erase_from_snapshot(copy, data_hash(records), Exclusions.at(site.folder.exclusions))
    assert described[7].tobytes() not in (copy / "records.npz").read_bytes()
    rest = read_snapshot(copy, data_hash(records))
    np.testing.assert_array_equal(rest.descriptors[rest.scan_index], np.delete(described, 7, 0))


def test_a_bids_folder_needs_no_id_column(site):
    subjects = ["sub-01", "sub-02", "sub-10"]
    for subject in subjects:
        (site.root / "bids" / subject / "anat").mkdir(parents=True)
    rows = "".join(f"{subject}\t3\t{at % 2}\t60\n" for at, subject in enumerate(subjects))
    (site.root / "bids" / "participants.tsv").write_text("participant_id\ttime\tevent\tage\n" + rows)
    edit_toml(site.folder.settings_file, data={"main": {"path": str(site.root / "bids")}})
    site.exclude("1")
    assert site.read(EXACT.with_settings(data={"patient": None})) == subjects[1:]


def test_logs_and_warnings_that_name_the_patient_are_blanked(site):
    site.approve(EXACT)
    lines = [f"Scan left out: visits.csv, row 9 (patient {GONE}, month 0)", "Scan left out: patient 0041208"]
    with closing(Store(site.folder.database)) as store:
        store.warn(study_hash(EXACT), "failed scans", lines)
        for log in (site.folder.log_file, site.folder.state / "site.log.1"):
            log.write_text("".join(f"2040-01-01 10:00:00,123 WARNING {line}\n" for line in lines))
        site.exclude(GONE)
        assert store.warnings(study_hash(EXACT)) == lines[1:]
    assert site.holding(*traces_of(GONE)) == []
    assert site.folder.log_file.read_text().endswith(f"---\n2040-01-01 10:00:00,123 WARNING {lines[1]}\n")


def test_a_short_id_counts_only_where_an_id_can_stand(site):
    site.write(["007", "008"])
    site.exclude("7", id_column="id")
    named = [
        "row 3 (patient 007, month 2)",
        "left out: '5', '007'.",
        "/data/sub-007/anat/x.nii",
        "7_m12.png is cut off",
    ]
    others = ["row 7 (patient 008, month 7)", "question 7 is closed", "/data/sub-017/x.nii"]
    assert naming(named + others, Exclusions.at(site.folder.exclusions)) == [True] * 4 + [False] * 3


@pytest.mark.parametrize(
    "step",
    [
        "surlon_client.exclusions.Exclusions.write",
        "surlon_client.erasure.erase_from_snapshot",
        "surlon_client.store.Store.amend",
        "surlon_client.store.Store.forget",
        "surlon_client.erasure.ScanCache",
    ],
)
def test_an_interrupted_exclusion_leaks_nothing_and_is_finished_by_repeating_it(site, monkeypatch, step):
    def crash(*arguments, **options):
        raise KeyboardInterrupt

    site.approve(EXACT)
    site.approve(PRIVATE)
    sums = InputSums(selection=TRAIN, columns=np.ones(1, bool))
    site.ask(EXACT, sums)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(step, crash)
        site.exclude(GONE)
    assert site.ask(PRIVATE, CountCohort(), run="c").code is Code.OK
    assert (site.ask(EXACT, sums, 1).code is Code.OK) == (not site.folder.exclusions.exists())
    for _ in range(2):
        site.exclude(GONE)
    assert site.holding(np.float64(AGE).tobytes(), *traces_of(GONE)) == []
    assert site.ask(EXACT, sums, run="b").code is Code.OK
    assert (len(site.in_memory(EXACT)), len(Exclusions.at(site.folder.exclusions).entries)) == (180, 1)


@pytest.mark.parametrize("in_export", [True, False])
def test_an_older_state_with_the_newer_list_loses_the_patient_again(site, in_export):
    site.approve(PRIVATE)
    older = site.folder.database.read_bytes()
    site.exclude(GONE)
    site.write([each for each in site.ids if in_export or each != GONE])
    site.folder.database.write_bytes(older)
    shutil.rmtree(site.folder.state / "approved")
    with closing(Store(site.folder.database)) as store:
        (approval,) = store.approvals()
    assert rebuild_copy(site.folder, approval)
    apply_exclusions(site.folder)
    assert len(read_snapshot(site.folder.snapshot(approval.study), approval.data)) == 199
    assert site.holding(np.float64(AGE).tobytes(), *traces_of(GONE)) == []


def test_a_copy_of_the_first_release_whose_export_is_gone(tmp_path):
    folder = SiteFolder(shutil.copytree(STORED / "site", tmp_path / "site"))
    scan = np.load(STORED / "data" / "1-6.npy").astype(np.float32).tobytes()
    copy = folder.snapshot(TERMS.study)
    assert scan in (copy / "scans.npy").read_bytes()
    assert "goes on without them" in exclude(folder.path, "P1", lambda _: True)
    assert scan not in (copy / "scans.npy").read_bytes()
    assert id_keys([b"p01"]).tobytes() not in (copy / "records.npz").read_bytes()
    assert ask_life_table(folder, number=2).code is Code.OK


def test_an_exact_run_of_the_first_release_is_covered(site):
    site.approve(EXACT)
    site.ask(EXACT, CountCohort())
    with closing(Store(site.folder.database)) as store, store._database as database:
        database.execute("UPDATE approvals SET approval = json_remove(approval, '$.grouping', '$.given', '$.path')")
        database.executescript("DELETE FROM cohorts; DELETE FROM patients")
    assert "now with 180 patients" in site.exclude(GONE)


def test_finished_models_are_listed(site):
    site.approve(EXACT)
    (results := Path(site.folder.result_folder(study_hash(EXACT), "a" * 32))).mkdir()
    assert "Finished models stay as they are" in (report := site.exclude(GONE))
    assert report.endswith(str(results))
