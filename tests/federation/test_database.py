import shutil
import sqlite3
from contextlib import closing

import pytest

from surlon.core.errors import UserError
from surlon.service.database import open_database

SCHEMA = "CREATE TABLE rows (value)"


def rows(path):
    with closing(open_database(path, 1, SCHEMA)) as database:
        return database.execute("SELECT value FROM rows").fetchall()


def test_a_commit_is_in_the_main_file_while_the_database_is_open(tmp_path):
    with closing(open_database(tmp_path / "live", 1, SCHEMA)) as database:
        with database:
            database.execute("INSERT INTO rows VALUES (6)")
        assert rows(shutil.copy(tmp_path / "live", tmp_path / "copy")) == [(6,)]


def test_a_write_ahead_log_that_a_killed_process_left_is_taken_in(tmp_path):
    (tmp_path / "live").mkdir()
    with closing(sqlite3.connect(tmp_path / "live" / "data")) as database:
        database.executescript(
            f"PRAGMA journal_mode = WAL; {SCHEMA}; PRAGMA user_version = 1; INSERT INTO rows VALUES (6)"
        )
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
        with pytest.raises(UserError, match="earlier release of surlon has it open"):
            rows(tmp_path / "live" / "data")
    assert (killed / "data-wal").stat().st_size
    assert rows(killed / "data") == [(6,)]
    assert [path.name for path in killed.iterdir()] == ["data"]


def test_an_old_sqlite_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(UserError, match=r"SQLite 3\.34\.1, and surlon needs 3\.35"):
        rows(tmp_path / "data")
    assert not list(tmp_path.iterdir())
