import numpy as np
import pytest

from benchmarks.known_risk import evaluate_everyone, known_cohort, known_model, known_study
from surlon.survival.metrics.calibration import calibration_error
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.table import metrics_frame

MODEL = known_model(known_study(landmarks=[0]))


@pytest.fixture(scope="module")
def folds():
    return [evaluate_everyone(MODEL, known_cohort(120, seed)) for seed in range(4)]


def test_figures_are_averaged_and_intervals_narrow(folds):
    rows, mean = [fold.find("auc", 0, 24) for fold in folds], combine(folds).find("auc", 0, 24)
    assert mean.value == pytest.approx(np.mean([row.value for row in rows]))
    assert (mean.patients, mean.events) == (480, sum(row.events for row in rows))
    assert mean.upper - mean.lower == pytest.approx(np.mean([row.upper - row.lower for row in rows]) / 2, rel=0.1)


def test_calibration_groups_and_curves_hold_every_patient(folds):
    combined = combine(folds)
    groups = [group for group in combined.calibration if group.horizon == 12]
    assert len(groups) <= 10
    assert sum(group.patients for group in groups) == sum(curve.patients for curve in combined.curves) == 480
    assert combined.find("calibration_error", 0, 12).upper == calibration_error(groups)[2]


def test_a_fold_without_an_estimate_is_left_out_and_said(folds):
    tiny = evaluate_everyone(MODEL, known_cohort(5, 0))
    row = combine([tiny, folds[0]]).find("auc", 0, 24)
    assert row.replace(note="") == folds[0].find("auc", 0, 24)
    assert row.note == "based on 1 of 2 folds"
    assert combine([tiny, tiny]).find("auc", 0, 24).note.startswith("no estimate")


def test_metrics_frame(folds):
    frame = metrics_frame(folds[0], {"north": folds[1], "global": folds[2]})
    assert ",".join(frame) == "scope,landmark,horizon,metric,value,lower,upper,patients,events,note"
    assert list(frame["scope"].unique()) == ["global", "north", "site global"]
    assert set(frame[frame["horizon"].isna()]["metric"]) == {"harrell_c", "antolini_c", "mean_auc"}
    assert list(metrics_frame(None, {})) == list(frame)


def test_folds_without_events_count_in_observed_over_expected():
    model = known_model(known_study(landmarks=[0], horizons=[1]))
    small = [evaluate_everyone(model, known_cohort(30, seed)) for seed in range(60)]
    assert sum(not fold.find("auc", 0, 1).events for fold in small) > 15
    row = combine(small).find("observed_over_expected", 0, 1)
    assert row.patients == 1800
    assert row.lower < 1 < row.upper
