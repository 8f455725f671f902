"""Visits at nominal months, and one patient who departs from them. No two totals may differ by that patient alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import surlon
from disclosure.totals import of_kind, overheard
from surlon.features.design import Design
from surlon.features.moments import FeatureSums, InputSums, SpanCounts
from surlon.questions.scanner_sums import ScannerSums

PATIENTS, MONTHS = 120, (0, 12, 24)
TABLE = {"patient": "id", "visit_time": "month", "time": "end", "event": "died", "time_unit": "months"}


def study_and_records(has_scan, landmarks=(24,), **scans):
    """`has_scan` takes each visit's patient and month."""
    random, owner, month = np.random.default_rng(0), np.repeat(np.arange(PATIENTS), 3), np.tile(MONTHS, PATIENTS)
    end = 24 + random.exponential(30, PATIENTS)[owner]
    visits = pd.DataFrame({"id": np.char.mod("%03d", owner), "month": month, "end": end, "died": 1})
    tables = {"prediction": {"landmarks": landmarks, "horizons": [12]}, "evaluation": {"test_fraction": 0}}
    plain = surlon.load_study(tables | {"data": TABLE, "model": {"patches": 2}, "training": {"max_steps": 1}})
    index = np.where(has_scan(owner, month), np.arange(len(owner)), -1)
    pixels = random.random((len(owner), 1, 4, 4), np.float32)
    records = replace(surlon.read_records(plain, visits), scans=pixels, scan_index=index)
    return plain.with_settings(data={"image": "scan"}, scans={"size": (4, 4), "method": "intensity"} | scans), records


def named(study, question, ending):
    return np.array([column.name.endswith(ending) for column in Design(study, question.scaling).columns])


def test_a_study_in_which_a_few_have_a_second_scan_is_refused_on_their_count_alone():
    heard = []
    with pytest.raises(surlon.UserError, match="have a second scan"):
        overheard(*study_and_records(lambda patient, month: (month == 0) | (patient == 7)), heard)
    assert [total.tolist() for _, total in of_kind(heard, SpanCounts)] == [[1, 0, 0, 0]]


@pytest.mark.parametrize(("missing", "has_slopes"), [(1, False), (30, True)])
def test_slopes_are_not_summed_if_they_differ_from_the_changes_in_a_few(missing, has_slopes):
    study, records = study_and_records(lambda patient, month: (month < 24) | (patient >= missing))
    heard = of_kind(overheard(study, records), FeatureSums)
    assert any(sums[1:, named(study, question, "slope")].any() for question, sums in heard) == has_slopes
    assert len(heard) == (3 if has_slopes else 1)


def test_every_total_of_the_scans_weighs_patients_alike():
    study, records = study_and_records(lambda patient, month: (month > 0) | (patient != 7), (6, 24), harmonise=True)
    heard = overheard(study, records)
    (features, (_, total, squares)), (scanners, sums) = of_kind(heard, FeatureSums)[-1], of_kind(heard, ScannerSums)[0]
    means, columns = named(study, features, "mean level"), scanners.split(sums)[0]
    (_, without_drift), (_, with_drift), _ = of_kind(heard, FeatureSums)
    inputs = of_kind(heard, InputSums)[0][1][:, 1] * features.scaling.scan_gain[0]
    np.testing.assert_allclose(2 * inputs, without_drift[1, means], rtol=1e-6)
    assert not without_drift[2, means].any() and not with_drift[2].any()
    centre, gain, own = (
        scanners.scaling.feature_mean[means],
        scanners.scaling.feature_gain[means],
        np.flatnonzero(means),
    )
    np.testing.assert_allclose(2 * (columns.total[own] / gain + PATIENTS * centre), total[means])
    about_the_centre = squares[means] - 2 * centre * total[means] + 2 * PATIENTS * centre**2
    np.testing.assert_allclose(2 * columns.squares[own] / gain**2, about_the_centre)
