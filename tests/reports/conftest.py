import numpy as np
import pytest

from benchmarks.known_risk import EVERYONE, known_cohort, known_model, known_study, split, summed
from surlon.estimation.cohort_flow import cohort_flow
from surlon.estimation.evaluation import evaluate_held_out
from surlon.estimation.site_figures import FiguresRequest, shown, site_figures
from surlon.features.workspace import Workspace
from surlon.questions.follow_up import shared_grid
from surlon.reports.content import RunSummary, TrainingCurve


@pytest.fixture(scope="package")
def summary():
    """A run whose names would all do something if they were read as markup."""
    study = known_study(name="<script>document.title = 'ran'</script> $a_{$ [bold]", landmarks=[0, 6])
    names = np.array(["<img src=x onerror=alert(1)>", "Zürich & $\\frac$", "=1+1"])
    sites = split(known_cohort(300, 0), names[np.arange(300) % 3])
    model, ask = known_model(study), summed(study, list(sites.values()))
    edges = shared_grid(ask, study)
    request = FiguresRequest(model=model, test=EVERYONE, training=EVERYONE, edges=edges)
    return RunSummary(
        study=study,
        sites=tuple(sites),
        flow=cohort_flow(ask, study),
        curves=[TrainingCurve(name="<b>network</b>", points=[(0, 4.0, None), (1, 3.5, 3.9), (2, 3.4, 3.8)])],
        chosen={"penalizer": "<i>0.01</i>"},
        notes=["[red]a note[/blue] <u>"],
        evaluation=evaluate_held_out(ask, study, model, EVERYONE, edges),
        baseline=model.baseline,
        site_figures=shown({name: site_figures(Workspace(study, own), request) for name, own in sites.items()}),
    )
