"""Inputs that give the outcome away, and sites that use another unit."""

import numpy as np
import pandas as pd
import pytest

from data.made_up import courses, refusal, study_of
from surlon import UserError, read_records
from surlon.data.cohort.scale import scale_warnings


def cohort(patients, seed=0):
    random = np.random.default_rng(seed)
    risk = random.normal(size=patients)
    onset, last = random.exponential(30 * np.exp(-2 * risk)), random.uniform(10, 60, patients)
    columns = {
        "risk": risk,
        "age": random.normal(70, 8, patients),
        "end": np.minimum(onset, last),
        "died": onset < last,
    }
    return pd.DataFrame({"id": range(patients), "month": 0} | columns)


@pytest.mark.parametrize(
    "restated",
    [
        lambda t: np.where(t.died, 2, t.id % 2),
        lambda t: np.log(t.end * 30.4),
        lambda t: (t.age + t.end / 12).round(3),
        lambda t: t.risk.where(t.died),
        lambda t: t.died * 10 + t.risk,
    ],
    ids=["status code", "time in another form", "age at the end", "known only after the event", "threshold"],
)
def test_a_restated_outcome_is_refused(restated):
    table = cohort(200).assign(x=restated)
    message = refusal(study_of(numeric=["risk", "age", "x"]), table)
    assert "'x' restates" in message and "'risk'" not in message
    assert len(read_records(study_of(numeric=["risk", "x"], trusted=["x"]), table)) == 200


def test_strong_predictors_and_small_sites_pass():
    for seed in range(60):
        table = cohort([2, 5, 12, 300][seed % 4], seed).assign(high=lambda t: t.risk > 0)
        read_records(study_of(numeric=["risk", "age"], categorical={"high": [False, True]}), table)


def test_a_diagnosis_is_refused_under_any_name():
    rows = [(n, month, dx, len(dx)) for n, (_, visits) in enumerate(courses(100)) for month, dx in visits]
    outcome = {"column": "dx", "from": ["MCI"], "to": ["Dementia"]}
    study = study_of(time=None, event=None, outcome=outcome, numeric=["code"])
    assert "'code' restates the diagnosis" in refusal(study, pd.DataFrame(rows, columns=["id", "month", "dx", "code"]))
    for name in ("DX", "DXCHANGE", "ST10CV_UCSFFSL_02_01_16"):
        with pytest.raises(UserError, match="gives the outcome away"):
            study_of({"preset": "tadpole-mci-ad"}, numeric=[name])


def warned(columns):
    study, pooled = study_of(numeric=["x"]), np.concatenate(columns)
    sites = [read_records(study, cohort(len(values)).assign(x=values)) for values in columns]
    return [bool(scale_warnings(study, site, [pooled.mean()], [pooled.std()])) for site in sites]


@pytest.mark.parametrize(
    ("factor", "skewed"), [(1000, False), (0.001, False), (2.2, False), (17.1, True), (0.058, True)]
)
def test_the_site_with_another_unit_is_warned(factor, skewed):
    random = np.random.default_rng(0)
    columns = [random.lognormal(0, 1, 150) if skewed else random.normal(75, 13, 150) for _ in range(4)]
    assert not any(warned(columns))
    assert warned([columns[0] * factor, *columns[1:]])[0]


def test_sites_that_merely_differ_are_not_warned():
    random = np.random.default_rng(0)
    assert not any(warned([random.normal(mean, 7, size) for mean, size in ((62, 200), (70, 3), (78, 200))]))
    assert not any(warned([1.0 * (random.random(100) < share) for share in (0, 0.1, 0.9)]))
    assert not any(warned([random.normal(mean, 1, 100) for mean in (-0.5, 0, 0.5)]))
