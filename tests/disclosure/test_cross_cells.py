"""Both of two values are common, but one patient alone has the two together. The Hessians' entry is then theirs."""

import numpy as np
import pandas as pd
import pytest

import surlon
from disclosure.totals import cohort, of_kind, overheard, study_of
from surlon.estimation import cross_cells
from surlon.features.moments import InputSums
from surlon.features.workspace import Workspace
from surlon.questions.all_rows import OverAllRows
from surlon.questions.hazard_sums import HazardInformation
from surlon.survival.partial_likelihood import TiedRiskSets
from surlon_sim import simulate

PATIENTS = 700


def crossed(kind):
    """The table, its inputs, and (terms,) twice with constants: two mixes whose product is 0 but in patient 0."""
    random, table = np.random.default_rng(0), cohort(PATIENTS)
    place = np.arange(PATIENTS)
    one, two = place % 10 == 0, (place % 10 == 1) | (place == 0)
    table.loc[0, "time"] = 150
    numeric, mixes = {"numeric": ["a", "x", "y"]}, ([0, 0, 1, 0], [0, 0, 0, 1])
    if kind == "reference":
        levels = np.where(two, "first", random.choice(["second", "third"], PATIENTS))
        inputs = {"numeric": ["a", "x"], "categorical": {"y": ["first", "second", "third"]}}
        return table.assign(x=one * 1, y=levels), inputs, ([0, 0, 1, 0, 0, 0], [1, 0, 0, -1, -1, 0])
    if kind == "gap":
        return table.assign(x=np.where(place, one, np.nan), y=two * 1), numeric, ([0, 0, 1, 0], [1, 0, -1, 0])
    if kind == "lower values":
        return table.assign(x=2 - one, y=1 - two), numeric, ([2, 0, -1, 0], [1, 0, 0, -1])
    dose = random.gamma(4, 10, PATIENTS) if kind == "dose" else 1
    return table.assign(x=one * dose, y=two * 1), numeric, mixes


def own_sums(study, question, total, mixes, centred=False):
    """Σ gᵏ·expected·u·v for k = 0, 1, from the pooled model's totals and the curves that the coordinator sent."""
    sums, point, times = question.split(study, total), question.points[0], question.times["event"]
    gains, centres = question.analysis.covariates.gains(study), question.analysis.covariates.centres(study)
    basis, root = times.basis(point.degree, 10), np.sqrt(times.events.ravel())
    slopes = np.array(mixes)[:, 1:] / gains
    means = (basis @ point.risk_sets)[:, 1:] @ slopes.T + np.array(mixes) @ np.append(1, centres) * (not centred)
    offsets, found = sums[0, "offset"] @ slopes.T, []
    for power, information in enumerate(sums[0, "information"][:2]):
        curves = np.column_stack([means * times.kaplan_meier[:, None] ** power, means[:, 1]])
        one, two, plain = np.linalg.lstsq(basis * root[:, None], curves * root[:, None])[0].T
        about_the_means = two @ offsets[:, 0] + one @ offsets[:, 1] + one @ sums[0, "expected"] @ plain
        found.append(slopes[0] @ information @ slopes[1] + about_the_means)
    return found


def withholding_nothing(monkeypatch):
    monkeypatch.setattr(cross_cells, "_withheld", lambda usable, *_: np.zeros((len(usable.terms),) * 2, bool))


@pytest.mark.parametrize("weakened", [True, False], ids=["weakened", "default"])
def test_the_patients_exit_day_and_marker(weakened, monkeypatch):
    if weakened:
        withholding_nothing(monkeypatch)
    table, inputs, mixes = crossed("indicators")
    study = study_of(data=inputs, evaluation={"test_fraction": 0})
    question, total = of_kind(overheard(study, table), HazardInformation)[-1]
    point, times, covariates = question.points[0], question.times["event"], question.analysis.covariates
    plain, timed = own_sums(study, question, total, mixes)
    moments = times.moments(times.basis(point.degree, 10) @ point.risk_sets)
    hazard = TiedRiskSets.of(times.events.ravel(), moments).hazard[0, :, 0]
    at = np.abs((times.kaplan_meier * hazard).cumsum() / hazard.cumsum() - timed / plain).argmin()
    slopes = point.beta * covariates.gain
    score = np.log(abs(plain) / hazard.cumsum()[at]) - slopes[1:] @ (1 - covariates.mean[1:])
    assert (abs(question.edges[times.intervals[at]] - 150) < 15) == weakened
    assert (abs(score / slopes[0] + covariates.mean[0] - table.loc[0, "a"]) < 0.2) == weakened


@pytest.mark.parametrize("kind", ["indicators", "lower values", "reference", "dose", "gap"])
def test_no_hessian_holds_the_patients_expected_events(kind):
    """Without the withholding, moving their marker moves the sum. With it, the entry holds no product at all."""
    table, inputs, mixes = crossed(kind)
    study = study_of(data=inputs, evaluation={"test_fraction": 0})
    tables = table, table.assign(a=table["a"] + 2 * (table.index == 0))
    asked = of_kind(overheard(study, table), HazardInformation)
    gain = asked[0][0].analysis.covariates.gain[0]
    assert len(asked) == 2
    for question, total in asked:
        open_points = tuple(own.replace(withheld=own.withheld & False) for own in question.points)
        opened = question.replace(points=open_points)
        answers = (opened.compute(Workspace(study, surlon.read_records(study, each))) for each in tables)
        before, after = (own_sums(study, opened, answer, mixes)[0] for answer in answers)
        assert after / before == pytest.approx(np.exp(2 * question.points[0].beta[0] * gain), rel=0.01)
        assert abs(own_sums(study, question, total, mixes, centred=True)[0]) < 0.01 * abs(before)
        for at, point in enumerate(question.points):
            products, apart = question.split(study, total)[at, "products"], ~np.eye(len(point.beta), dtype=bool)
            assert point.withheld.any()
            assert not (products.size and products[np.tile(point.withheld & apart, (2, 2))].any())


@pytest.mark.parametrize("kind", ["indicators", "lower values", "reference", "dose", "gap"])
def test_the_errors_hardly_move(kind, monkeypatch):
    table, inputs, _ = crossed(kind)
    study = study_of(data=inputs, evaluation={"test_fraction": 0})
    found = simulate(study, data=table).coefficients
    withholding_nothing(monkeypatch)
    expected = simulate(study, data=table).coefficients
    np.testing.assert_allclose(found["se"], expected["se"], rtol=0.01)
    assert (np.abs(found["beta"] - expected["beta"]) < 0.02 * expected["se"]).all()


@pytest.mark.parametrize("min_cell", [1, 10], ids=["weakened", "default"])
def test_the_one_patient_with_a_later_row(min_cell):
    """The total over all rows, less that at the landmark, would be that row."""
    table = cohort(200).assign(start=0, event=lambda own: 1 * own["event"])
    later = table[:1].assign(start=5, a=7.0)
    table.loc[0, ["time", "event"]] = 5, 0
    data = {"patient": "id", "visit_time": "start", "stop": "time", "event": "event", "time_unit": "days"}
    given = {"data": data | {"numeric": ["a"]}, "model": {"kind": "cox"}, "privacy": {"min_cell": min_cell}}
    study = surlon.load_study(given | {"prediction": {"landmarks": [0], "horizons": [365]}})
    heard = overheard(study.with_settings(evaluation={"test_fraction": 0}), pd.concat([table, later]))
    totals = [total[0, 1] for own, total in of_kind(heard, OverAllRows) if isinstance(own.question, InputSums)]
    assert [round(total - of_kind(heard, InputSums)[0][1][0, 1], 6) for total in totals] == [7] * (min_cell == 1)
