"""Explanations with competing events, splines and site baselines."""

import numpy as np
import pandas as pd
import pytest

import surlon
from surlon.explanation.folder import outlook
from surlon.explanation.parts import survival_part
from surlon_sim import simulate
from training import clinic


@pytest.fixture(scope="module")
def trained():
    frame = clinic.cohort(700, sites=True)
    model = simulate(clinic.study(model={"splines": ["a"], "baseline": "site"}), data=frame).model
    return model, frame.assign(a=frame["a"].mask(frame["id"] == 7, 1.5), b=frame["b"].mask(frame["id"] == 7, 1.2))


def test_every_risk_on_the_page_is_a_cumulative_incidence(trained, tmp_path):
    model, frame = trained
    found, row = surlon.explain(model, frame, 7, tmp_path / "out"), model.predict(frame[7:8]).iloc[0]
    assert row["baseline"] == "site" and 1 - row["survival"] > row["risk"] + 0.1
    said, (section,) = outlook(found), survival_part(found).sections
    assert f"is {row['risk']:.0%} within 3 years" in said.headline and not said.cautions
    assert any(f"comes first is {row['competing_risk']:.0%} within 3" in line for line in said.findings)
    assert section.tables[0].rows[0][3:6:2] == (f"{row['risk']:.0%}", f"{row['competing_risk']:.0%}")
    for chart, name in zip(section.charts, ("risk", "competing_risk"), strict=True):
        assert np.interp(3, chart.series[0].x, chart.series[0].y) == pytest.approx(row[name])
    curves = pd.read_csv(tmp_path / "out" / "survival.csv")
    np.testing.assert_allclose(curves[["survival", "risk", "competing_risk"]].sum(axis=1), 1)
    assert (tmp_path / "out" / "competing_contributions.csv").exists()


def test_each_cause_has_its_contributions_and_a_splines_terms_add_up(trained):
    model, frame = trained
    found = surlon.explain(model, frame, 7)
    for cause, table, sign in (("event", found.contributions, -1), ("competing", found.competing_contributions, 1)):
        own, effects = model.of_cause(cause), table.set_index("input")["contribution"]
        usual = frame[7:8].assign(**dict(zip("ab", own.predictor.scaling.table_mean, strict=True)))
        scores = [surlon.predict(own, each)["risk_score"][0] for each in (frame[7:8], usual)]
        assert sorted(effects.index) == ["a", "b"] and effects.sum() == pytest.approx(scores[0] - scores[1])
        assert sign * effects["b"] > 0


def test_a_patient_of_another_site_is_told_of_the_pooled_baseline(trained):
    model, frame = trained
    (caution,) = outlook(surlon.explain(model, frame.assign(site="west"), 7)).cautions
    assert "no baseline hazard for this patient's site" in caution
