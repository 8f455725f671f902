"""A fit that gave up says so, and an ordinary one does not."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sksurv.util import Surv

import surlon
from benchmarks.real_tables import tcga_study
from surlon.estimation.fit import fit_model
from surlon.estimation.quasi_newton import QuasiNewton
from surlon.models.optimisers import ElasticNet
from surlon.questions.cox import CoxGradient
from surlon_sim import FederatedSurvival, simulate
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


@pytest.mark.parametrize(
    ("min_cell", "when"), [(1, "when no step could lower its loss any more"), (10, "after 10 steps")]
)
def test_a_cox_fit_that_stalls_stops_and_says_so(min_cell, when):
    study, asked = small.study(model={"kind": "cox"}, training={"penalizer": 0}, privacy={"min_cell": min_cell}), []
    records = surlon.read_records(study, small.table())
    assert not fit_model(small.job_of(study, records)).notes

    job = small.job_of(study, records, asked)
    uphill = replace(job, ask=lambda question: job.ask(question) * (-1 if isinstance(question, CoxGradient) else 1))
    (note,) = fit_model(uphill).notes
    assert note.startswith(f"The Cox model had not converged {when}.")
    assert sum(isinstance(question, CoxGradient) for question in asked) < 20


@pytest.mark.parametrize("seed", range(5))
def test_two_strong_inputs_get_few_steps_and_no_note(seed):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(300, 2))
    onset, end = random.exponential(np.exp(-(2**0.5) * inputs.sum(1))), random.exponential(2, 300)
    # The estimator turns notes into warnings, which fail a test.
    FederatedSurvival(n_sites=1).fit(inputs, Surv.from_arrays(onset < end, np.minimum(onset, end)))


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


def test_two_skewed_columns_reach_the_pooled_fit_within_the_steps_that_small_cells_allow():
    random = np.random.default_rng(0)
    inputs = random.lognormal(0, 0.8, (20_000, 2))
    time, censoring = (
        random.exponential(100 * np.exp(-(inputs @ [0.6, -0.5]).clip(-8, 8))),
        random.uniform(0, 150, 20_000),
    )
    table = pd.DataFrame(inputs, columns=["a", "b"]).assign(
        time=np.minimum(time, censoring) + 0.01, event=time < censoring
    )
    data = {"time": "time", "event": "event", "time_unit": "days", "numeric": ["a", "b"]}
    study = {"data": data, "model": {"kind": "cox"}, "prediction": {"landmarks": [0], "horizons": [30]}}
    merged, pooled = (simulate(study | {"privacy": {"min_cell": size}}, data=table) for size in (10, 1))
    slope = np.polyfit(*(run.model.predict(table[:500])["risk_score"] for run in (pooled, merged)), 1)[0]
    assert slope == pytest.approx(1, abs=0.02)
