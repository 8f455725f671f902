"""The tutorial's own code blocks, run in their order."""

import contextlib
import io
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from in_r import in_r
from surlon.cli import app

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial-publishing.md").read_text(encoding="utf-8")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
BLOCKS = BLOCK.findall(PAGE)
PROSE = BLOCK.sub("", PAGE)


def code(language):
    return [text for kind, text in BLOCKS if kind == language]


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The reader's folder, and what each block of Python printed."""
    folder, names, printed = tmp_path_factory.mktemp("tutorial"), {}, []
    script = "".join(code("r"))
    in_r(f'local({{\nhome <- setwd("{folder}")\n{script}setwd(home)\n}})')
    with contextlib.chdir(folder):
        for kind, text in BLOCKS:
            if kind == "toml":
                Path(text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")
            elif kind == "sh":
                for line in text.splitlines():
                    done = CliRunner().invoke(app, shlex.split(line.removeprefix("surlon ")))
                    assert done.exit_code == 0, done.output
            elif kind == "python":
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(text, names)
                printed.append(output.getvalue())
    return folder, printed


def test_it_prints_what_the_page_shows(followed):
    assert [text.split() for text in followed[1]] == [text.split() for text in code("text")]


def test_the_text_quotes_only_figures_that_were_printed():
    quoted = set(re.findall(r"\d+\.\d+", PROSE))
    assert quoted
    assert quoted <= set(" ".join(code("text")).split())


def test_every_file_that_it_names_is_there(followed):
    named = re.findall(r"`((?:run|validation)/[^`]+)`", PROSE)
    assert len(named) > 15
    assert [name for name in named if not (followed[0] / name).exists()] == []


@pytest.mark.parametrize("name", ["rotterdam", "gbsg", "mgus2"])
def test_its_tables_are_those_of_the_benchmarks(followed, real_data, name):
    ours, theirs = (pd.read_csv(folder / f"{name}.csv") for folder in (followed[0], real_data / "r_survival"))
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False)
