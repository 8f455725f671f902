import pytest

from federation import toy
from surlon.questions import catalogue
from surlon_sim.loopback import LoopbackFederation


@pytest.fixture
def toy_questions(monkeypatch):
    monkeypatch.setattr(catalogue, "COMMON", (*catalogue.COMMON, toy.Scaled, toy.WideScaled))


@pytest.fixture
def folders(tmp_path):
    """A coordinator and three sites that have joined it. No process runs."""
    names = ("north", "east", "west")
    return LoopbackFederation(tmp_path, {name: toy.write_table(tmp_path / f"SECRET-{name}.csv") for name in names})
