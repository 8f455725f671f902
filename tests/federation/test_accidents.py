"""Full disks, power cuts and lost files."""

import errno
import os
import resource
import signal
from contextlib import closing, contextmanager

import pytest

from federation import toy
from privacy.made_up import ordinary_patients, records_of
from surlon.core.errors import RunError, UserError
from surlon.core.files import write_atomically
from surlon_client import approve, site_status
from surlon_client.audit import AuditLog
from surlon_client.ledger import Ledger
from surlon_client.snapshot import write_snapshot
from surlon_client.store import Store


@contextmanager
def no_file_beyond(size):
    """The kernel then refuses a write as it does on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_file_that_cannot_be_written_is_named_and_stays_as_it_was(tmp_path):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(OSError, match="file'") as caught, no_file_beyond(10):
        write_atomically(tmp_path / "file", "new" * 10)
    assert caught.value.errno == errno.EFBIG
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_snapshot_that_does_not_fit_leaves_no_patients_behind(tmp_path):
    with pytest.raises(OSError, match="copy"), no_file_beyond(20_000):
        write_snapshot(records_of(ordinary_patients(150)), tmp_path / "copy")
    assert not list(tmp_path.iterdir())


def test_a_database_that_cannot_be_written_is_an_error_with_a_remedy(folders):
    north = folders.sites["north"]
    with (
        closing(Store(north.database)),
        closing(Ledger(north.ledger)),
        pytest.raises(RunError, match=r"state.*disk has room"),
        no_file_beyond(2000),
    ):
        approve(north.path, toy.study(), lambda _: True, trust_coordinator=True)


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
def test_a_lost_ledger_is_not_begun_anew(folders, lose):
    north = folders.sites["north"]
    site_status(north.path)
    lose(north.ledger)
    for _ in range(2):
        with pytest.raises(UserError, match=r"ledger\.sqlite is missing or empty"):
            site_status(north.path)


def test_half_a_line_in_the_audit_log_neither_breaks_the_chain_nor_hides_a_change(tmp_path):
    audit = AuditLog(tmp_path / "audit")
    audit.append("first")
    audit.append("second")
    with pytest.raises(OSError, match="audit'"), no_file_beyond(audit.path.stat().st_size + 30):
        audit.append("torn")
    audit.append("third")
    verdict = audit.verify()
    assert (verdict.entries, verdict.torn, verdict.broken_at) == (3, 1, None)
    whole = audit.path.read_text().splitlines(keepends=True)
    for second, broken_at in ((whole[1].replace("second", "other"), 4), (whole[1][:30] + "\n", 4), ("", 3)):
        audit.path.write_text("".join([whole[0], second, *whole[2:]]))
        assert audit.verify().broken_at == broken_at
