import subprocess
import sys

import click
import pytest
import typer

import surlon
from surlon.cli import app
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


def commands_under(group, path=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from commands_under(command, (*path, name))
        else:
            yield (*path, name), command


COMMANDS = dict(commands_under(typer.main.get_command(app)))


def test_the_first_help_says_what_surlon_is():
    assert "Train survival models across hospitals" in run("-m", "surlon", "--help").stdout


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_describes_every_argument_and_its_examples_parse(path):
    command = COMMANDS[path]
    shown = " ".join(command.get_help(click.Context(command, terminal_width=1000)).split())
    assert [each.name for each in command.params if not each.help or shown.count(each.help) != 1] == []
    assert not command.get_short_help_str(62).endswith("...")
    for example in (command.epilog or "").splitlines()[2:]:
        words = example.split()
        assert words[: len(path) + 1] == ["surlon", *path]
        command.make_context(path[-1], words[len(path) + 1 :])


def test_a_mistake_exits_2_with_the_file_the_key_and_the_nearest_key(tmp_path):
    (tmp_path / "s.toml").write_text(STUDY + "[training]\nstratgy = 'exact'")
    result = run("-m", "surlon", "simulate", tmp_path / "s.toml", "--out", tmp_path / "run")
    assert result.returncode == 2
    assert result.stderr == f"Error: {tmp_path / 's.toml'}, training: unknown key 'stratgy'. Did you mean 'strategy'?\n"


def test_a_full_disk_exits_1_so_that_a_service_is_started_again():
    full = "def app(**_): raise OSError(errno.ENOSPC, 'No space left on device', 'nginx.conf')"
    result = run("-c", f"import errno; from surlon import cli\n{full}\ncli.app = app; cli.main()")
    assert (result.returncode, result.stderr) == (1, "Error: nginx.conf: No space left on device.\n")


def test_a_study_saved_on_windows_is_the_same_study(tmp_path):
    (tmp_path / "plain.toml").write_text(STUDY)
    (tmp_path / "notepad.toml").write_text(STUDY, encoding="utf-8-sig", newline="\r\n")
    assert surlon.load_study(tmp_path / "notepad.toml") == surlon.load_study(tmp_path / "plain.toml")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("time_step = nan", "time_step: must be a finite number.$"),
        ("[model]\nwidth = 'wide'", "model.width: must be a whole number.$"),
        ("[model]\nchanges = 'perhaps'", "model.changes: must be true or false.$"),
        ("[model]\nbaseline = 'own'", "model.baseline: must be 'pooled' or 'site'.$"),
        ("[model]\npromise = 3", "model.promise: must be a table"),
        ("[scans]\nsize = [8]", "scans.size: must list at least 2, and lists 1.$"),
        ("[scans]\nsize = [8, 8, 8, 8]", "scans.size: must list at most 3"),
        ("[model]\nwidth = 10\nheads = 4", "must divide width"),
        ("[model]\nkind = 'cox'\nchanges = true", "always has changes = false"),
        ("[model", "not valid TOML"),
    ],
)
def test_settings_that_make_no_sense_are_refused(extra, message, tmp_path):
    (tmp_path / "s.toml").write_text(STUDY + extra)
    with pytest.raises(UserError, match=message):
        surlon.load_study(tmp_path / "s.toml")


def test_help_shows_brackets_as_they_are():
    shown = run("-m", "surlon", "predict", "--help").stdout
    assert "[required]" in shown and "\\[" not in shown


@pytest.mark.parametrize(
    ("table", "code", "said"), [("visits.csv", 0, "m\\xe4nnlich"), ("größe.csv", 2, "PYTHONUTF8=1")]
)
def test_an_ascii_locale_gives_no_traceback(table, code, said, tmp_path, monkeypatch):
    (tmp_path / table).write_text("end,died,sex\n20,1,männlich\n40,0,weiblich\n", "utf-8")
    keys = f'[data]\npath = "{table}"\ncategorical = {{ sex = ["männlich", "weiblich"] }}'
    (tmp_path / "study.toml").write_text(STUDY.replace("[data]", keys), "utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    result = run("-m", "surlon", "check", tmp_path / "study.toml", "--out", tmp_path / "check")
    assert (result.returncode, said in result.stdout + result.stderr) == (code, True), result.stderr
