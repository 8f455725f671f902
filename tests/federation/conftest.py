import pytest

from federation import toy
from surlon.questions.catalogue import QUESTIONS
from surlon_sim.loopback import LoopbackFederation


@pytest.fixture
def toy_questions(monkeypatch):
    for question in (toy.Scaled, toy.WideScaled):
        monkeypatch.setitem(QUESTIONS, question.__name__, question)


@pytest.fixture
def folders(tmp_path):
    """A coordinator and three sites that have joined it. No process runs."""
    names = ("north", "east", "west")
    return LoopbackFederation(tmp_path, {name: toy.write_table(tmp_path / f"SECRET-{name}.csv") for name in names})
