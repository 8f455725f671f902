"""Risks from equation.csv alone, by the formulas in docs/equation.md, are those of `predict`."""

import csv
import math
import re

import numpy as np
import pytest

from surlon.core.errors import UserError
from surlon.reports.csv_files import write_csv
from surlon.reports.equation import equation_sections
from surlon.reports.splines import spline_sections
from surlon.survival.isotonic import Calibration
from surlon_sim import simulate
from training import clinic, small


class Reader:
    """Plain Python, and nothing of surlon's."""

    def __init__(self, path):
        with path.open(encoding="utf-8", newline="") as file:
            self.rows = list(csv.DictReader(file))

    def of(self, **wanted):
        return [row for row in self.rows if all(row[key] == value for key, value in wanted.items())]

    def values(self, **wanted):
        return [float(row["value"]) for row in self.of(**wanted)]

    def value(self, cause, term, column, patient):
        given = patient[column]
        if given is None or given != given:
            return None
        if term.startswith(f"{column}="):
            return float(term == f"{column}={given}")
        x = max([given, *self.values(cause=cause, quantity="lowest", term=column)])
        x = min([x, *self.values(cause=cause, quantity="highest", term=column)])
        if not (order := len(term) - len(column)):
            return x
        t = self.values(cause=cause, quantity="knot", term=column)
        own, before, last = (max(x - knot, 0) ** 3 for knot in (t[order - 1], t[-2], t[-1]))
        bend = own - (before * (t[-1] - t[order - 1]) - last * (t[-2] - t[order - 1])) / (t[-1] - t[-2])
        return bend / (t[-1] - t[0]) ** 2

    def score(self, cause, patient):
        (score,) = self.values(cause=cause, quantity="constant")
        for row in self.of(cause=cause, quantity="coefficient"):
            (centre,) = self.values(cause=cause, quantity="centre", term=row["term"])
            if (value := self.value(cause, row["term"], row["column"], patient)) is not None:
                score += float(row["value"]) * (value - centre)
        return score

    def hazards(self, cause, patient, landmark):
        """The patient's cumulative hazard by time."""
        where = {"cause": cause, "landmark": str(float(landmark))}
        rows = self.of(**where, quantity="baseline_hazard", site=patient.get("site", ""))
        rows, factor = rows or self.of(**where, quantity="baseline_hazard", site=""), self.score(cause, patient)
        hazard = {float(row["horizon"]): float(row["value"]) * math.exp(factor) for row in rows}
        before, after = [0.0], [0.0]
        for horizon in dict.fromkeys(row["horizon"] for row in self.of(**where, quantity="calibrated_risk")):
            points = (self.values(**where, quantity=f"{un}calibrated_risk", horizon=horizon) for un in ("un", ""))
            before.append(hazard[float(horizon)])
            after.append(max(after[-1], -math.log1p(-np.interp(-math.expm1(-before[-1]), *points))))
        return {time: np.interp(own, before, after) for time, own in hazard.items()} if before[1:] else hazard

    def risk(self, patient, landmark, horizon):
        event = self.hazards("event", patient, landmark)
        if not self.of(cause="competing"):
            return -math.expm1(-event[horizon])
        other, risk, a, b = self.hazards("competing", patient, landmark), 0, 0, 0
        for time in sorted(time for time in {*event, *other} if time <= horizon):
            if (rise := (next_a := event.get(time, a)) + (next_b := other.get(time, b)) - a - b) > 0:
                risk += (math.exp(-a - b) - math.exp(-next_a - next_b)) * (next_a - a) / rise
            a, b = next_a, next_b
        return risk


def cohort(**kind):
    frame = clinic.cohort(500, **kind)
    frame = frame.assign(a=1985 + 4 * frame["a"], b=np.exp(frame["b"]), arm=np.array([*"xyz"])[frame["id"] % 3])
    frame.loc[::17, "b"], frame.loc[::19, "arm"] = np.nan, None
    return frame


def study(**settings):
    arms = {"categorical": {"arm": [*"xyz"]}}
    return clinic.study(competing=settings.pop("competing", False), data=arms, **settings)


def bent_calibration(own):
    points = np.array([[0.05, 0.3], [0.15, 0.35]]), np.array([[0.1, 0.5, 0.7], [0.02, 0.6, 0.65]])
    return own.replace(calibration=Calibration.of([list(points)]))


CASES = {
    "plain": {},
    "private": {"model": {"splines": ["b"]}, "privacy": {"epsilon": 10, "expected_patients": 500}},
    "sites": {"model": {"splines": ["a", "b"], "baseline": "site"}},
    "competing": {"competing": True, "model": {"splines": ["b"], "baseline": "site"}},
}


@pytest.mark.parametrize("case", CASES)
def test_a_reader_gets_the_risks_of_predict(case, tmp_path):
    frame = cohort(competing=0.08 * (case == "competing"), sites=case != "private")
    trained = simulate(study(**CASES[case]), data=frame).model
    frame.loc[1, "b"], frame.loc[2, "site"] = 40, "elsewhere"
    if case == "private":
        frame.loc[3, "b"] = 1e4
        assert trained.predictor.scaling.limits[1, 1] < 1e4
    assert bool(trained.site_baselines) == (case in ("sites", "competing"))
    calibrated = bent_calibration(trained).replace(competing=trained.competing and bent_calibration(trained.competing))
    for model in (trained, calibrated):
        write_csv(equation_sections(model)[0].files[0].frame, tmp_path / "equation.csv")
        reader, predicted = Reader(tmp_path / "equation.csv"), model.predict(frame[:6])
        predicted = predicted[predicted["risk_score"].abs() < 15]
        found = [reader.risk(dict(frame.loc[int(row.patient)]), 0, row.horizon) for row in predicted.itertuples()]
        np.testing.assert_allclose(found, predicted["risk"], atol=1e-6)
        assert len(found) >= 8 and np.ptp(found) > 0.1


def test_the_file_of_a_run_serves_every_landmark_and_the_worked_example(tmp_path):
    settings, frame = small.study(model={"kind": "cox", "splines": ["a"]}, simulation={"sites": 1}), small.table(250)
    run = simulate(settings, data=frame, out=tmp_path / "run")
    reader, patients = Reader(tmp_path / "run" / "equation.csv"), frame[frame["id"] < "p0012"]
    for row in run.model.predict(patients).dropna(subset="risk").itertuples():
        latest = patients[(patients["id"] == row.patient) & (patients["month"] <= row.landmark)].ffill().iloc[-1]
        assert reader.risk(dict(latest), row.landmark, row.horizon) == pytest.approx(row.risk, abs=1e-6)

    (section,) = equation_sections(run.model)
    shown = {name: value for name, _, _, value, _ in section.tables[0].rows}
    example = {"a": float(shown["a"]), "b": float(shown["b"]), "arm": "z"}
    assert float(section.tables[0].rows[-1][-1]) == pytest.approx(reader.score("event", example), abs=1e-4)
    assert re.search(r"[\d.]+%", section.text[-1])[0] == f"{reader.risk(example, 4, 6):.2%}"

    curve = spline_sections(run.model)[0].charts[0].series[0]
    scores = [reader.score("event", example | {"a": value}) for value in curve.x]
    assert np.ptp(np.log(curve.y) - scores) < 1e-9 < np.ptp(scores)


def test_a_model_with_summaries_has_none():
    model = simulate(study(model={"summaries": True}), data=cohort(competing=0)).model
    assert not equation_sections(model)
    with pytest.raises(UserError, match="has an equation"):
        _ = model.equation
