"""With start and stop rows, an input or a level that appears only after the landmark has its hazard ratio."""

import numpy as np
import pandas as pd
import pytest

import surlon
from in_r import in_r
from surlon_sim import simulate

STAGES = {"stage": ["mild", "moderate", "severe"]}
INPUTS = {
    "stage + dose": {"numeric": ["dose"], "categorical": STAGES},
    "treated": {"numeric": ["treated"]},
}


@pytest.fixture(scope="module")
def rows():
    """Nobody is severe, treated or dosed at the start. Those who live long enough become all three."""
    random, ids = np.random.default_rng(0), np.arange(600)
    moderate, switch = random.random(600) < 0.5, np.ceil(random.uniform(50, 2500, 600))
    time = random.exponential(2000 / (1 + moderate))
    time = np.ceil(np.where(time < switch, time, switch + random.exponential(2000 / 6, 600)))
    first = pd.DataFrame({"id": ids, "start": 0, "stop": np.minimum(time, switch).clip(max=2000), "treated": 0})
    first = first.assign(died=1 * (time == first["stop"]), stage=np.where(moderate, "moderate", "mild"), dose=0.0)
    later = first.assign(start=switch, stop=time.clip(max=2000), died=1 * (time <= 2000), stage="severe", treated=1)
    later["dose"] = random.gamma(4, 100, 600).round()
    return pd.concat([first, later[later["start"] < later["stop"]]], ignore_index=True)


@pytest.fixture(scope="module")
def in_coxph(rows):
    fits = ", ".join(
        f"coxph(Surv(start, stop, died) ~ {terms}, rows, cluster = id)" for terms in ("dose + stage", "treated")
    )
    code = f"lapply(list({fits}), function(fit) list(beta = unname(coef(fit)), se = sqrt(diag(fit$var))))"
    return dict(zip(INPUTS, in_r(code, rows=rows), strict=True))


def ran(rows, inputs, min_cell, **model):
    data = {"patient": "id", "visit_time": "start", "stop": "stop", "event": "died", "time_unit": "days"} | inputs
    given = {"data": data, "model": {"kind": "cox"} | model, "prediction": {"landmarks": [0], "horizons": [365]}}
    return simulate(surlon.load_study(given | {"privacy": {"min_cell": min_cell}}), data=rows)


@pytest.mark.parametrize("min_cell", [1, 10])
@pytest.mark.parametrize("terms", INPUTS)
def test_the_ratios_are_those_of_r(rows, in_coxph, terms, min_cell):
    run, expected = ran(rows, INPUTS[terms], min_cell), in_coxph[terms]
    found, exact = run.coefficients.query("baseline == 'pooled'"), min_cell == 1
    assert (np.abs(found["beta"] - expected["beta"]) < (1e-4 if exact else 0.15) * np.array(expected["se"])).all()
    np.testing.assert_allclose(found["se"], expected["se"], rtol=1e-4 if exact else 0.03)
    assert f"'{INPUTS[terms]['numeric'][0]}' is not used by the prediction model" in " ".join(run.summary.notes)


def test_a_spline_gets_its_knots_from_later_rows(rows):
    run = ran(rows, INPUTS["stage + dose"], 10, splines=["dose"])
    assert not run.model.predictor.scaling.splines
    assert run.coefficients.set_index("term").loc["dose'", "beta"].notna().all()
    (section,) = (own for own in run.summary.extra_sections if own.title == "Hazard ratios")
    table = {label.text: cell for label, cell, _ in section.tables[0].rows}
    assert list(table) == ["dose", "stage=moderate", "stage=severe"]
    assert table["dose"].text == "see its curve" and table["dose"].detail.startswith("joint p")


def test_a_column_that_few_patients_ever_have_is_named(rows):
    rows = rows.assign(rare=1 * rows["id"].isin(rows["id"][-3:]) * rows["treated"])
    run = ran(rows, {"numeric": ["treated", "rare"]}, 10)
    assert "In the hazard ratios, 'rare' is not used: fewer than 10 patients" in " ".join(run.summary.notes)
    assert run.coefficients.query("baseline == 'pooled'")["beta"].notna().tolist() == [True, False]
