"""What a restored site and a restored coordinator know."""

import shutil
from contextlib import closing

import pytest

from federation.linked import Linked
from privacy.made_up import table_study
from privacy.test_ledger import FLOW, RESIDUALS, STUDY, Sites
from surlon.core.errors import UserError
from surlon.core.files import locked
from surlon.protocol.codes import Code
from surlon.study.hashing import study_hash
from surlon_client import approve, withdraw
from surlon_client.backup import back_up_site
from surlon_client.exclusion import exclude
from surlon_client.exclusions import Exclusions
from surlon_client.ledger import Ledger
from surlon_client.restore import restore_site
from surlon_client.settling import settle_ledger
from surlon_client.snapshot import snapshot_keys
from surlon_client.store import Store
from surlon_server import enrol, revoke
from surlon_server.backup import back_up_server, restore_server
from surlon_server.progress import ProgressFile

LATER = STUDY.with_settings(name="later", privacy={"epsilon": 3})
EXACT = table_study(privacy={"epsilon": None})


class Site(Sites):
    def __init__(self, root):
        super().__init__(root, ["north"])
        self.root, self.file = root, root / "backups" / "north.backup"
        self.file.parent.mkdir()

    def back_up(self, **options):
        return back_up_site(self.north.path, self.file, **options)

    def lose(self, *names):
        self.close()
        for name in names:
            (self.north.state / name).unlink()
        if not names:
            shutil.rmtree(self.north.path)

    def restore(self):
        self.close()
        return restore_site(self.file, self.north.path)

    def settle(self, **given):
        return settle_ledger(self.north.path, lambda _: True, **given)

    def approve(self, study):
        approve(self.north.path, study, lambda _: True, trust_coordinator=True)

    def left(self):
        with closing(Ledger(self.north.ledger)) as ledger:
            return ledger.left(self.north.settings().policy)[0]

    def approved(self):
        with closing(Store(self.north.database)) as store:
            return [approval.study for approval in store.approvals()]


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path)) as one:
        yield one


@pytest.fixture
def linked(tmp_path, monkeypatch):
    with closing(Linked(tmp_path, ["north", "east", "west"], monkeypatch)) as three:
        yield three


@pytest.mark.parametrize("lost", ["keys.json", "site.sqlite", "audit.jsonl"])
def test_over_a_surviving_ledger_a_private_study_goes_on_at_no_cost(site, lost):
    site.back_up()
    site.ask(FLOW)
    site.lose(lost)
    site.restore()
    assert site.left() == 4
    assert site.ask(RESIDUALS).code is Code.OK
    assert site.charges() == [(6, 2)]
    assert (site.north.audit.verify().broken_at is not None) == (lost == "audit.jsonl")


@pytest.mark.parametrize("harm", [b"", b"not a database" * 100, None], ids=["emptied", "damaged", "deleted"])
def test_a_surviving_audit_log_gives_the_exact_charges_of_a_lost_ledger(site, harm):
    site.approve(LATER)
    site.back_up(journal=False)
    site.ask(FLOW)
    site.lose("ledger.sqlite")
    if harm is not None:
        site.north.ledger.write_bytes(harm)
    site.restore()
    assert site.left() == 4
    assert [site.ask(FLOW, study).code for study in (STUDY, LATER)] == [Code.BUDGET, Code.OK]


def test_the_journal_knows_of_studies_that_were_approved_after_the_backup(site):
    site.back_up()
    site.approve(LATER)
    site.ask(FLOW), site.ask(FLOW, LATER)
    for _ in range(2):
        site.lose()
        site.restore()
        assert site.left() == 1
        assert site.ask(FLOW).code is Code.BUDGET
    site.approve(last := STUDY.with_settings(name="last", privacy={"epsilon": 1}))
    assert site.ask(FLOW, last).code is Code.OK
    site.lose()
    site.restore()
    assert site.left() == 0


def test_a_finished_study_is_run_again_from_a_restored_ledger(site):
    first = site.run()
    site.back_up()
    site.lose()
    assert site.restore().count("\n") == 0
    assert site.left() == 4 and list(site.north.results.glob("*/model/model.json"))
    assert site.run().model.digest() == first.model.digest()


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_an_old_copy_of_the_journal_is_not_trusted(site, copy):
    withdraw(site.north.path, STUDY)
    site.back_up()
    tape = shutil.copytree(site.file.parent, site.root / "tape", copy_function=copy)
    site.approve(STUDY)
    site.ask(FLOW)
    site.lose()
    shutil.copytree(tape, site.file.parent, copy_function=copy, dirs_exist_ok=True)
    assert "site settle" in site.restore()
    assert site.left() == 0


def test_no_private_study_is_approved_behind_the_back_of_a_journal(site):
    site.back_up()
    away = site.file.parent.rename(site.root / "unmounted")
    site.file.parent.mkdir()
    with pytest.raises(UserError, match=r"journal .* is out of reach"):
        site.approve(LATER)
    assert site.ask(FLOW).code is Code.OK
    with pytest.raises(UserError, match="That is done here"):
        withdraw(site.north.path, STUDY)
    assert site.approved() == []
    assert "Delete it if it turns up" in back_up_site(site.north.path, away / "other", journal=False)
    site.approve(LATER)


def test_a_journal_that_was_moved_with_its_backup_blocks_nothing_and_is_not_trusted(site):
    site.back_up()
    (site.root / "elsewhere").mkdir()
    for file in site.file.parent.iterdir():
        file.rename(site.root / "elsewhere" / file.name)
    site.approve(LATER)
    site.lose()
    restore_site(site.root / "elsewhere" / site.file.name, site.north.path)
    assert site.left() == 0


def test_an_old_copy_of_the_whole_folder_is_not_taken_for_the_survivor(site):
    site.back_up()
    old = shutil.copytree(site.north.path, site.root / "old")
    site.approve(LATER)
    site.ask(FLOW, LATER)
    site.lose()
    old.rename(site.north.path)
    site.restore()
    assert site.left() == 1


def test_with_no_record_the_site_fails_closed_until_it_is_told_the_amount(site):
    site.approve(EXACT)
    site.back_up(journal=False)
    site.lose()
    site.restore()
    assert [site.ask(FLOW, study).code for study in (STUDY, EXACT)] == [Code.BUDGET, Code.OK]
    for study in (LATER, EXACT.with_settings(name="new")):
        with pytest.raises(UserError, match="site settle"):
            site.approve(study)
    site.lose("ledger.sqlite")
    site.restore()
    assert site.left() == 0
    assert not settle_ledger(site.north.path, lambda _: False, epsilon=0) and site.left() == 0
    site.settle(epsilon=2, delta=1e-5)
    assert site.left() == 8 and site.ask(FLOW).code is Code.OK
    with pytest.raises(UserError, match="nothing to settle"):
        site.settle(epsilon=0)


@pytest.mark.parametrize("journal", [True, False])
@pytest.mark.parametrize(("given", "code"), [({"epsilon": 0}, Code.OK), ({"epsilon": 1, "delta": 1e-6}, Code.BUDGET)])
def test_an_unfinished_study_goes_on_only_if_nothing_was_spent(site, journal, given, code):
    site.ask(FLOW)
    site.back_up(journal=journal)
    site.lose()
    site.restore()
    site.settle(**given)
    assert site.ask(RESIDUALS).code is code
    assert site.left() == 4 - given["epsilon"]


@pytest.mark.parametrize("journal", [True, False])
def test_the_shipped_audit_log_settles_the_ledger_and_withdrawals_exactly(site, journal):
    site.approve(EXACT)
    site.back_up(journal=journal)
    site.approve(LATER)
    site.ask(FLOW, LATER)
    withdraw(site.north.path, EXACT)
    lines = site.north.audit.path.read_text().splitlines(keepends=True)
    site.lose()
    site.restore()
    shipped = site.root / "shipped.jsonl"
    for wrong, cause in ((lines[-3:], "begins too late"), (lines[:-4] + lines[-2:], "missing or changed")):
        shipped.write_text("".join(wrong))
        with pytest.raises(UserError, match=cause):
            site.settle(audit_log=shipped)
    with pytest.raises(UserError, match="own log"):
        site.settle(audit_log=site.north.audit.path)
    shipped.write_text("".join(lines[2:]) + site.north.audit.path.read_text().splitlines()[-1])
    site.settle(audit_log=shipped)
    assert site.left() == 7 and site.approved() == [study_hash(STUDY)]
    assert site.ask(FLOW).code is Code.OK
    with pytest.raises(UserError, match="has had answers that the ledger has lost"):
        site.approve(LATER)


@pytest.mark.parametrize(
    "given", [{}, {"epsilon": -1}, {"epsilon": float("nan")}, {"epsilon": 1}, {"epsilon": 1, "delta": 2}]
)
def test_an_amount_that_makes_no_sense_settles_nothing(site, given):
    site.back_up(journal=False)
    site.lose()
    site.restore()
    with pytest.raises(UserError, match="--"):
        site.settle(**given)
    assert site.left() == 0


@pytest.mark.parametrize("lost", [("keys.json",), ("site.sqlite",), ()], ids=["keys", "approvals", "the folder"])
def test_a_withdrawn_study_stays_withdrawn(site, lost):
    site.approve(EXACT)
    site.back_up()
    withdraw(site.north.path, STUDY), withdraw(site.north.path, EXACT)
    site.lose(*lost)
    site.restore()
    assert site.approved() == [] and not site.north.snapshot(study_hash(STUDY)).exists()


@pytest.mark.parametrize(
    "lost", [("site.sqlite",), ("excluded.json",), ()], ids=["approvals", "the list", "the folder"]
)
def test_a_patient_who_was_excluded_before_or_after_the_backup_stays_out(site, lost):
    everyone = set(snapshot_keys(copy := site.north.snapshot(study_hash(STUDY))))
    exclude(site.north.path, "0-7", lambda _: True)
    site.back_up()
    exclude(site.north.path, "0-8", lambda _: True)
    remaining, listed = set(snapshot_keys(copy)), Exclusions.at(site.north.exclusions)
    site.lose(*lost)
    site.restore()
    assert set(snapshot_keys(copy)) == remaining and len(everyone - remaining) == 2
    assert Exclusions.at(site.north.exclusions) == listed
    if not lost:
        site.settle(epsilon=0)
    assert site.ask(FLOW).code is Code.OK


def test_no_study_goes_on_if_an_exclusion_is_on_record_and_its_patients_are_not(site):
    site.back_up(journal=False)
    exclude(site.north.path, "0-7", lambda _: True)
    site.lose("excluded.json")
    assert "Exclude those patients again" in site.restore()
    assert site.approved() == []


def test_a_copy_of_the_records_is_made_again_only_from_the_approved_export(site):
    site.back_up()
    site.lose()
    export = site.tables["north"].read_text()
    site.tables["north"].write_text("".join(export.splitlines(keepends=True)[:-20]))
    assert "needs the export that it was approved on" in site.restore()
    site.tables["north"].write_text(export)
    site.restore()
    site.settle(epsilon=0)
    assert site.ask(FLOW).code is Code.OK


def test_an_exact_run_outlives_the_loss_of_a_site_and_of_the_coordinator(linked, tmp_path):
    linked.approve(EXACT)
    expected, north = linked.run(EXACT, "undisturbed"), linked.sites["north"]
    linked.run(EXACT, until=2)
    back_up_site(north.path, tmp_path / "north.backup"), back_up_server(linked.server.path, tmp_path / "server.backup")
    linked.run(EXACT, until=5)
    linked.stop()
    shutil.rmtree(north.path), shutil.rmtree(linked.server.path)
    restore_site(tmp_path / "north.backup", north.path), restore_server(tmp_path / "server.backup", linked.server.path)
    before = {request.binding for name, request, reply in linked.exchanged if name == "north" and reply.blob}
    linked.exchanged.clear()
    assert linked.run(EXACT).model.digest() == expected.model.digest()
    answered = [
        asked for name, asked, reply in linked.exchanged if name == "north" and asked.header.question and reply.blob
    ]
    assert answered and before.isdisjoint(request.binding for request in answered)


def test_the_coordinator_is_not_restored_under_a_run(site):
    back_up_server(server := site.folders.server.path, site.file)
    (out := site.root / "run").mkdir()
    ProgressFile(site.folders.server, "0" * 32, "study", out)
    with locked(out), pytest.raises(UserError, match="Stop it first"):
        restore_server(site.file, server)
    restore_server(site.file, server)


@pytest.mark.parametrize("old_file", [False, True], ids=["after the backup", "before it, and an old file came back"])
def test_a_revocation_is_not_undone(linked, tmp_path, old_file):
    server, old = linked.server, linked.server.federation_file.read_bytes()
    if old_file:
        revoke(server.path, "west")
    back_up_server(server.path, tmp_path / "backup")
    server.federation_file.write_bytes(old) if old_file else revoke(server.path, "west")
    server.identity.unlink()
    restore_server(tmp_path / "backup", server.path)
    assert [site.name for site in server.federation().sites] == ["north", "east"] and server.identity.exists()
    with pytest.raises(UserError, match="revoked"):
        enrol(server.path, [linked.sites["west"].request_file])
