from math import nan
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from surlon.cli import app
from surlon.survival.metrics.results import Estimate, Evaluation
from surlon_sim import demonstration


@pytest.mark.parametrize(
    ("auc", "correlation", "words"),
    [
        (0.814, 0.67, "the AUC is 0.81, and the risk score has a correlation of 0.67"),
        (None, nan, "too few for an AUC, and the risk score has no measurable correlation"),
    ],
)
def test_it_closes_with_the_figures_that_there_are(monkeypatch, tmp_path, auc, correlation, words):
    row = Estimate(metric="auc", landmark=12, horizon=24, value=auc, patients=8, events=2)
    run = SimpleNamespace(summary=SimpleNamespace(evaluation=Evaluation(estimates=(row,))))
    monkeypatch.setattr(demonstration, "heads_demo", lambda *_, **__: (run, correlation))
    result = CliRunner().invoke(app, ["demo", "--heads", "--out", str(tmp_path)], catch_exceptions=False)
    assert words in result.stdout and "explanation.html" in result.stdout
