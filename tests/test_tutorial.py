"""Each tutorial's own code blocks, run in their order as a reader would, and what its text says of the results."""

import contextlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

import surlon
from deployment.cohort import needs_nginx
from in_r import in_r
from surlon_sim.loopback import free_port

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?")
# How far a printed fraction may lie from the page's. A private run's noise follows no seed: its AUC has an SD of 0.03.
TOLERANCES = {"table": 0.02, "mri": 0.06, "hospitals": 0.2, "publishing": 0}
TUTORIALS = [pytest.param(name, marks=[needs_nginx] if name == "hospitals" else []) for name in TOLERANCES]


def page(name):
    return (DOCS / f"tutorial-{name}.md").read_text(encoding="utf-8")


@contextlib.contextmanager
def terminal(scratch):
    """One bash for a whole page, so that its background jobs outlast a block. Yields a function to type into it."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "120"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash", "-e"], **pipes, env=environment, encoding="utf-8", start_new_session=True) as bash:

        def run(commands):
            output = scratch / "output"
            print(f"{{\n{commands}}} </dev/null &>{shlex.quote(str(output))}; echo", file=bash.stdin, flush=True)
            assert bash.stdout.readline(), f"{commands}\n{output.read_text(encoding='utf-8')}"
            return output.read_text(encoding="utf-8")

        try:
            yield run
        finally:
            os.killpg(bash.pid, signal.SIGTERM)


@dataclass(frozen=True)
class Followed:
    folder: Path
    outputs: list[tuple[str, str, str]]
    """For each `text` block: the language of the block before it, what the page shows, and what that block printed."""


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    @cache
    def followed(name):
        folder, names, outputs, printed = tmp_path_factory.mktemp(name), {}, [], []
        with contextlib.chdir(folder), terminal(tmp_path_factory.mktemp("terminal")) as run:
            for language, text in BLOCK.findall(page(name).replace("8443", str(free_port()))):
                match language:
                    case "sh":
                        printed.append((language, run(text)))
                    case "python":
                        with contextlib.redirect_stdout(io.StringIO()) as output:
                            exec(text, names)
                        printed.append((language, output.getvalue()))
                    case "r":
                        in_r(f'local({{\nhome <- setwd("{folder}")\n{text}setwd(home)\n}})')
                    case "toml":
                        Path(text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")
                    case "text":
                        outputs.append((printed[-1][0], text, printed[-1][1]))
                    case _:
                        assert language == "diagram"
        return Followed(folder, outputs)

    return followed


def numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


@pytest.mark.parametrize("name", TUTORIALS)
def test_it_prints_what_the_page_shows(follow, name):
    assert follow(name).outputs
    for language, shown, printed in follow(name).outputs:
        if language == "python":
            assert NUMBER.sub("0", printed).split() == NUMBER.sub("0", shown).split(), printed
            assert numbers(printed) == pytest.approx(numbers(shown), rel=0, abs=TOLERANCES[name]), printed
        else:
            # Of a command, the page shows an excerpt.
            rest = iter(numbers(printed))
            assert all(number in rest for number in numbers(shown)), printed


@pytest.mark.parametrize("name", TOLERANCES)
def test_the_text_quotes_only_figures_that_it_shows(name):
    shown = [text for language, text in BLOCK.findall(page(name)) if language == "text"]
    assert set(re.findall(r"\d+\.\d+", BLOCK.sub("", page(name)))) <= set(" ".join(shown).split())


@pytest.mark.parametrize("name", TUTORIALS)
def test_every_file_that_it_names_is_there(follow, name):
    named = re.findall(r"`([\w-]+/[\w./-]+)`", BLOCK.sub("", page(name)))
    assert named
    assert [path for path in named if not (follow(name).folder / path).exists()] == []


def test_the_trial_is_drafted_as_its_page_says(follow):
    draft = surlon.draft_study(follow("table").folder / "trial.csv")
    assert '\npatient = "pidnum"' in draft.text
    assert all(f'"{later}"' in draft.text for later in ("cd420", "cd496", "offtrt", "r"))
    assert any("cens" in question for question in draft.questions)


def test_only_the_scan_that_was_cut_short_fails(follow):
    scans = pd.concat(pd.read_csv(file) for file in follow("mri").folder.glob("*-check/scan-quality.csv"))
    assert scans.loc[scans["verdict"] == "failed", "patient"].tolist() == ["sub-000001"]
    assert scans["change"].count() == 3, "the whole heads went through morphometry"


@needs_nginx
def test_the_private_model_has_learnt_something(follow):
    folder = follow("hospitals").folder
    assert json.loads((folder / "run" / "privacy.json").read_text(encoding="utf-8"))["epsilon"] == 3
    metrics = surlon.evaluate(folder / "run" / "model", folder / "north.csv").metrics
    assert metrics.query("metric == 'auc'")["value"].item() > 0.68


@pytest.mark.parametrize("name", ["rotterdam", "gbsg", "mgus2"])
def test_the_papers_tables_are_those_of_the_benchmarks(follow, real_data, name):
    folders = (follow("publishing").folder, real_data / "r_survival")
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / f"{name}.csv") for folder in folders), check_dtype=False)
