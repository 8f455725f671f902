import subprocess
import sys

import pytest

import surlon
from surlon.core.errors import UserError

STUDY = """
[data]
time = "end"
event = "died"
time_unit = "days"
[prediction]
landmarks = [0]
horizons = [30]
"""


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, encoding="utf-8")


def test_help_lists_every_command_without_importing_anything_heavy():
    result = run("-X", "importtime", "-m", "surlon", "--help")
    assert all(f"\n  {name} " in result.stdout for name in ("demo", "simulate", "predict", "server", "site"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "pandas", "flwr", "pydantic"}


def test_a_mistake_exits_2_with_the_file_the_key_and_the_nearest_key(tmp_path):
    (tmp_path / "s.toml").write_text(STUDY + "[training]\nstratgy = 'exact'")
    result = run("-m", "surlon", "simulate", tmp_path / "s.toml", "--out", tmp_path / "run")
    assert result.returncode == 2
    assert result.stderr == f"Error: {tmp_path / 's.toml'}, training: unknown key 'stratgy'. Did you mean 'strategy'?\n"


def test_a_study_saved_on_windows_is_the_same_study(tmp_path):
    (tmp_path / "plain.toml").write_text(STUDY)
    (tmp_path / "notepad.toml").write_text(STUDY, encoding="utf-8-sig", newline="\r\n")
    assert surlon.load_study(tmp_path / "notepad.toml") == surlon.load_study(tmp_path / "plain.toml")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("time_step = nan", "time_step: Input should be a finite number"),
        ("[model]\nwidth = 10\nheads = 4", "must divide width"),
        ("[model]\nkind = 'cox'\nchanges = true", "always has changes = false"),
        ("[model", "not valid TOML"),
    ],
)
def test_settings_that_make_no_sense_are_refused(extra, message, tmp_path):
    (tmp_path / "s.toml").write_text(STUDY + extra)
    with pytest.raises(UserError, match=message):
        surlon.load_study(tmp_path / "s.toml")
