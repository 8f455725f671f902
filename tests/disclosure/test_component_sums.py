"""`fpca-cox` and `lofpca-cox`, with visits at nominal months and one patient who departs from them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import surlon
from disclosure.test_scan_schedules import MONTHS, study_and_records
from disclosure.totals import of_kind, overheard
from surlon.features.groups.component_sums import CovarianceProduct, TrendSums
from surlon.features.groups.components import MeanComponents
from surlon.features.moments import FeatureSums, InputSums
from surlon.features.patches import Patching
from surlon.questions.scanner_sums import ScannerSums

ODD = 7


def misses_a_scan(patient, month):
    return (patient != ODD) | (month != 12)


def cohort_for(kind, has_scan, landmarks=(24,), **scans):
    study, records = study_and_records(has_scan, landmarks, **scans)
    model = {"kind": kind, "patches": 4, "components": 3}
    return study.with_settings(model=model), records


def shows_the_odd_patient(study, records):
    """Whether some mix of the totals of scans is a mix of that one patient's scans. Each patch is one pixel."""
    heard = overheard(study, records)
    ((_, inputs),), ((question, trend),) = of_kind(heard, InputSums), of_kind(heard, TrendSums)
    assert Patching.of(study).pixels == 1
    totals = np.vstack([inputs[:, 1], trend, question.scaling.scan_mean.ravel()])
    own = records.scans[records.scan_index[(records.owner == ODD) & (records.scan_index >= 0)]].reshape(-1, 16)

    def rank(*rows):
        return torch.linalg.matrix_rank(torch.nn.functional.normalize(torch.tensor(np.vstack(rows))), atol=1e-7)

    return bool(rank(totals, own) < rank(totals) + rank(own))


@pytest.fixture(params=[True, False], ids=["weakened", "default"])
def weakened(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(MeanComponents, "centres_itself", False)
    return request.param


@pytest.mark.parametrize("kind", ["fpca-cox", "lofpca-cox"])
def test_a_missed_scan_is_not_in_the_totals_of_scans(kind, weakened):
    assert shows_the_odd_patient(*cohort_for(kind, misses_a_scan, MONTHS)) == weakened


def test_nor_is_the_one_first_scan_that_came_late():
    study, records = cohort_for("fpca-cox", lambda _, month: month == 0)
    late = records.visit_time + (records.owner == ODD) * (records.visit_time == 0)
    assert not shows_the_odd_patient(study, replace(records, visit_time=late))


def test_the_scores_totals_are_not_asked_for(weakened):
    """Those of the patients on schedule add up to a known number, so the total would be the odd patient's scores."""
    study, records = cohort_for("lofpca-cox", misses_a_scan, harmonise=True)
    heard = overheard(study, records)
    ((_, (seen, total, _)),), (question, sums) = of_kind(heard, FeatureSums), of_kind(heard, ScannerSums)[0]
    assert seen.all()
    assert total.any() == question.split(sums)[0].total[:-1].any() == weakened


def test_a_few_with_a_third_scan_are_refused():
    """The covariance within patients would be theirs alone."""
    with pytest.raises(surlon.UserError, match="three scans"):
        overheard(*cohort_for("lofpca-cox", lambda patient, month: (month < 24) | (patient == ODD)))


def test_components_of_visits_rest_on_the_patients_with_a_third_scan():
    heard = overheard(*cohort_for("lofpca-cox", lambda patient, month: (month < 24) | (patient < 25)))
    assert {question.basis.shape[:2] for question, _ in of_kind(heard, CovarianceProduct)} == {(3, 2), (2, 1)}
