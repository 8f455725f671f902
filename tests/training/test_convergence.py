"""A fit that gave up says so, and an ordinary one does not."""

from dataclasses import replace

import numpy as np
import pytest

import surlon
from benchmarks.real_tables import tcga_study
from surlon.estimation.fit import fit_model
from surlon.estimation.quasi_newton import QuasiNewton
from surlon.models.optimisers import ElasticNet
from surlon.questions.cox import CoxGradient
from surlon_sim import simulate
from training import small

CENTRES = {
    "eortc_bladder/bladder0.csv": {"site": "Center", "time": "Surtime", "event": "Status"}
    | {"numeric": ["Chemo", "Tustat"]},
    "lung/lung.csv": {"site": "inst", "time": "time", "event": "status", "event_values": [2], "censored_values": [1]}
    | {"numeric": ["age", "sex", "ph.ecog", "ph.karno", "meal.cal", "wt.loss"]},
}


def test_a_collapsed_line_search_is_stalled_and_not_converged():
    """Both problems are ‖w‖²/2, and the second is told that uphill is downhill."""
    penalty, state = ElasticNet.of(np.zeros(1), 0), QuasiNewton.start(np.ones((2, 3)))
    assert not (state.converged(penalty, 1e-8) | state.stalled).any()
    for _ in range(15):
        state = state.step((state.trial**2).sum(-1) / 2, state.trial * [[1], [-1]], penalty)
    assert state.converged(penalty, 1e-8).tolist() == [True, False]
    assert state.stalled.tolist() == [False, True]


def test_a_cox_fit_that_stalls_stops_and_says_so():
    study, asked = small.study(model={"kind": "cox"}, training={"penalizer": 0}), []
    records = surlon.read_records(study, small.table())
    assert not fit_model(small.job_of(study, records)).notes

    job = small.job_of(study, records, asked)
    uphill = replace(job, ask=lambda question: job.ask(question) * (-1 if isinstance(question, CoxGradient) else 1))
    (note,) = fit_model(uphill).notes
    assert note.startswith("The Cox model had not converged when no step could lower its loss any more.")
    assert sum(isinstance(question, CoxGradient) for question in asked) < 20


@pytest.mark.parametrize("masks", [False, True], ids=["plain", "masks"])
@pytest.mark.parametrize("penalizer", [0, None])
@pytest.mark.parametrize("file", [*CENTRES, "tcga"])
def test_real_tables_converge(file, penalizer, masks, real_data):
    if file == "tcga":
        study, table = tcga_study(real_data)
    else:
        data, table = CENTRES[file] | {"path": real_data / file, "time_unit": "days"}, None
        study = surlon.load_study({"data": data, "prediction": {"landmarks": [0], "horizons": [180, 365]}})
    study = study.with_settings(model={"kind": "cox"}, training={"penalizer": penalizer}, simulation={"masks": masks})
    assert not [note for note in simulate(study, data=table).summary.notes if "converged" in note]
