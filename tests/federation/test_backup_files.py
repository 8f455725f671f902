"""What `backup` writes, what `restore` refuses, and being killed in either."""

import gzip
import hashlib
import io
import itertools
import json
import os
import shutil
import sqlite3
import tarfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from federation.linked import Killed
from federation.test_accidents import no_file_beyond
from federation.test_restoring import EXACT, LATER, Site
from formats.test_stored import STORED, charges
from privacy.test_ledger import FLOW, RESIDUALS, STUDY
from surlon.core.errors import RunError, UserError
from surlon.core.files import locked
from surlon.protocol.codes import Code
from surlon.service.archive import read_manifest, unpack
from surlon.service.backups import last_backup
from surlon.study.hashing import study_hash
from surlon_client import init_site, site_status, withdraw
from surlon_client.backup import back_up_site
from surlon_client.epoch import epoch_of
from surlon_client.folder import SiteFolder
from surlon_client.ledger import Ledger
from surlon_client.restore import restore_site
from surlon_server import init_server
from surlon_server.backup import back_up_server, restore_server
from test_command_line import run


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path)) as one:
        one.back_up()
        yield one


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def repacked(file, change):
    """`change` gets the manifest and the other members, each a TarInfo and its bytes."""
    with tarfile.open(file) as archive:
        (first, listing), *members = [(member, archive.extractfile(member).read()) for member in archive]
    manifest = json.loads(listing)
    change(manifest, members)
    with tarfile.open(file, "w:gz") as archive:
        for member, content in [(first, json.dumps(manifest).encode()), *members]:
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def added(name, kind=tarfile.REGTYPE, listed=True):
    def change(manifest, members):
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, "site.toml"
        members.append((member, b""))
        if listed:
            manifest["files"][name] = hashlib.sha256(b"").hexdigest()

    return change


def without_ledger(manifest, members):
    del manifest["files"]["state/ledger.sqlite"]
    members[:] = [each for each in members if each[0].name != "state/ledger.sqlite"]


HARMS = {
    "absent": (Path.unlink, "There is no file"),
    "empty": (lambda file: file.write_bytes(b""), "not a backup"),
    "text": (lambda file: file.write_text("id,time\n1,2\n"), "not a backup"),
    "gzipped text": (lambda file: file.write_bytes(gzip.compress(b"id,time\n" * 999)), "not a backup"),
    "half": (lambda file: os.truncate(file, file.stat().st_size // 2), "cut short"),
    "last byte": (lambda file: os.truncate(file, file.stat().st_size - 1), "cut short"),
    "later": (lambda file: repacked(file, lambda manifest, _: manifest.update(version=2)), "format version 2"),
    "changed": (lambda file: repacked(file, lambda _, m: m.append((m.pop()[0], b"{}"))), "not have its checksum"),
    "removed": (lambda file: repacked(file, lambda _, members: members.pop()), "it lacks"),
    "no ledger": (lambda file: repacked(file, without_ledger), "lacks state/ledger.sqlite"),
    "escaping": (lambda file: repacked(file, added("../outside")), "no path inside a folder"),
    "absolute": (lambda file: repacked(file, added(str(file.parent / "outside"))), "no path inside a folder"),
    "unlisted": (lambda file: repacked(file, added("more", listed=False)), "not a file on its list"),
    "link": (lambda file: repacked(file, added("more", tarfile.SYMTYPE)), "not a file on its list"),
}


def test_a_bad_backup_is_refused_with_the_cause_and_changes_nothing(site):
    good = site.file.read_bytes()
    for name, (harm, cause) in HARMS.items():
        site.file.write_bytes(good)
        harm(site.file)
        before = contents(site.root)
        for folder in (site.north.path, site.root / "new"):
            with pytest.raises(UserError, match=cause):
                restore_site(site.file, folder)
        assert contents(site.root) == before and not (site.root / "new").exists(), name


def test_a_flipped_bit_is_refused_or_changes_no_file(site):
    good, manifest, refused = site.file.read_bytes(), read_manifest(site.file), 0
    for at in (places := range(10, len(good), 23)):
        site.file.write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        try:
            assert unpack(site.file) == manifest
        except UserError:
            refused += 1
    assert refused > 0.9 * len(places)


def test_a_backup_is_not_restored_over_or_written_over_anything_else(site):
    server, other, second = site.folders.server.path, site.root / "other", site.root / "second"
    init_site(other, "north", site.tables["north"])
    init_server(second, site.folders.server.federation().host, site.folders.server.federation().port)
    back_up_server(server, coordinators := site.root / "server.backup")
    before = contents(site.root)
    for call, arguments, cause in [
        (restore_site, (site.file, other), "a site with other keys"),
        (restore_server, (coordinators, second), "a coordinator with other keys"),
        (restore_site, (coordinators, site.north.path), "backup of a coordinator. Use `surlon server restore`"),
        (restore_server, (site.file, server), "backup of a site"),
        (restore_site, (site.file, server), "not by a site"),
        (restore_site, (site.file, site.file.parent), "not by a site"),
        (restore_site, (site.file, site.tables["north"]), "is a file"),
        (restore_site, (site.north.path, site.file), "There is no file"),
        (back_up_site, (other, site.file), "is not a backup of"),
        (back_up_site, (other, site.tables["north"]), "is not a backup of"),
        (back_up_site, (other, site.file.parent), "is not a backup of"),
        (back_up_site, (other, other / "backup"), "would be lost with it"),
        (back_up_server, (server, site.root / "absent" / "backup"), "There is no folder"),
    ]:
        with pytest.raises(UserError, match=cause):
            call(*arguments)
    assert contents(site.root) == before


def test_no_restore_under_a_running_service(site):
    with locked(site.north.service_lock), pytest.raises(UserError, match=r"is running\. Stop it first"):
        site.restore()
    assert epoch_of(site.north) is None


def test_a_backup_is_private_and_holds_no_records_and_no_log_of_errors(site):
    site.north.log_file.write_text("patient 7 has two scans")
    site.north.settings_file.chmod(0o600)
    site.back_up()
    assert set(read_manifest(site.file).files) == {
        *("site.toml", "request.json", "federation.json", "state/keys.json", "state/journals.json"),
        *("state/site.sqlite", "state/ledger.sqlite", "state/audit.jsonl", "state/audit.anchor"),
    }
    assert [path.stat().st_mode & 0o777 for path in site.file.parent.iterdir()] == [0o600] * 3
    assert last_backup(site.north.state).isoformat() == read_manifest(site.file).time
    site.lose()
    site.restore()
    for path in (site.north.state, site.north.results, site.north.keys_file, site.north.settings_file):
        assert not path.stat().st_mode & 0o077


def test_a_backup_that_fails_leaves_the_earlier_one(site):
    good, time = site.file.read_bytes(), last_backup(site.north.state)
    with pytest.raises((OSError, RunError)), no_file_beyond(9000):
        site.back_up()
    site.north.database.write_bytes(b"damaged" * 999)
    with pytest.raises(UserError, match=r"site\.sqlite is missing or damaged, so no backup was made"):
        site.back_up()
    assert site.file.read_bytes() == good and last_backup(site.north.state) == time
    assert len(list(site.file.parent.iterdir())) == 3


def test_a_backup_of_a_busy_site_has_a_whole_log_and_a_ledger_that_is_not_behind_it(site):
    def answer():
        with closing(Ledger(site.north.ledger)) as ledger:
            for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                question = RESIDUALS.replace(step=step)
                ledger.once(STUDY, "data", site.north.settings().policy, question, lambda: RESIDUALS.log_hazard)
                begun.set()

    begun, done, answers = threading.Event(), threading.Event(), set()
    (node := threading.Thread(target=answer)).start()
    try:
        assert begun.wait(60)
        for number in range(5):
            site.back_up()
            unpack(site.file, (copy := SiteFolder(site.root / str(number))).path)
            notes = [json.loads(line) for line in copy.audit.path.read_text().split("\n")[:-1] if '"noised"' in line]
            assert copy.audit.verify().broken_at is None and charges(copy)[0][-1] >= notes[-1]["answers"]
            answers.add(notes[-1]["answers"])
    finally:
        done.set()
        node.join()
    assert len(answers) > 1


@pytest.mark.parametrize("journal", [True, False])
def test_a_restore_killed_before_any_rename_serves_nothing_and_can_be_run_again(site, monkeypatch, journal):
    site.approve(EXACT)
    site.back_up(journal=journal)
    site.approve(LATER)
    site.ask(FLOW, LATER)
    withdraw(site.north.path, EXACT)
    replace = Path.replace

    def killed_at(moment):
        calls = itertools.count()

        def dying(path, target):
            if next(calls) == moment:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patched:
            patched.setattr(Path, "replace", dying)
            try:
                site.restore()
            except Killed:
                return True
        return False

    for moment in itertools.count():
        site.lose()
        if not killed_at(moment):
            break
        with pytest.raises(UserError, match=r"has not finished|holds no site\.toml"):
            site_status(site.north.path)
        site.restore()
        assert site.left() == (1 if journal else 0) and site.north.audit.verify().broken_at is None
        assert (study_hash(EXACT) in site.approved()) != journal
        assert site.ask(FLOW).code is Code.BUDGET
    assert moment > 8


def test_a_folder_from_the_first_release_is_backed_up_as_it_is_and_restored(tmp_path):
    site = SiteFolder(shutil.copytree(STORED, tmp_path / "stored") / "site")
    back_up_site(site.path, tmp_path / "backup")
    with closing(sqlite3.connect(site.ledger)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
    restore_site(tmp_path / "backup", (restored := SiteFolder(tmp_path / "stored" / "restored")).path)
    assert charges(restored) == charges(site) != []
    assert restored.audit.verify().broken_at is None


def test_the_commands(site):
    def surlon(*arguments):
        result = run("-m", "surlon", *arguments)
        return result.returncode, result.stdout + result.stderr

    new = site.root / "new"
    assert surlon("site", "backup", site.north.path, site.file, "--no-journal")[0] == 0
    assert [path.name for path in site.file.parent.iterdir()] == [site.file.name]
    assert "`surlon site settle`" in surlon("site", "restore", site.file, new)[1]
    assert surlon("site", "settle", new, "--epsilon", "2", "--delta", "1e-5", "--yes")[0] == 0
    assert "ε = 8 of 10" in site_status(new)
    assert surlon("server", "backup", site.folders.server.path, site.root / "server.backup")[0] == 0
    assert surlon("server", "restore", site.root / "server.backup", site.root / "server")[0] == 0
    assert surlon("server", "restore", site.file, site.root / "another") == (
        2,
        f"Error: {site.file} is the backup of a site. Use `surlon site restore`.\n",
    )


def test_a_checkpoint_that_was_never_begun_does_not_stop_backups(site):
    site.folders.server.checkpoint("0" * 32).touch()
    back_up_server(site.folders.server.path, site.root / "server #1?.backup")
    assert not any("runs" in name for name in read_manifest(site.root / "server #1?.backup").files)
