from dataclasses import replace

import numpy as np
import pytest

from explanation.small import ODD_NAME, small_model, small_records, small_study
from surlon.explanation.case import Case
from surlon.explanation.contributions import _scans, contributions
from surlon.explanation.occlusion import occlude
from surlon.features.table import table_values


@pytest.fixture(scope="module")
def cox():
    study = small_study(kind="cox")
    records = small_records(study)
    return Case.of(small_model(study, records), records, 3, 18)


def test_in_a_cox_model_it_is_the_coefficient_times_the_distance_from_the_mean(cox):
    predictor, scaling = cox.model.predictor, cox.model.predictor.scaling
    beta = (predictor.linear * scaling.feature_gain)[:5] * scaling.table_gain[0]
    values = table_values(cox.study, cox.history)
    found = contributions(cox).set_index("input").loc[["age", ODD_NAME, "gene", "sex"]]
    for column, reference in (("contribution", scaling.table_mean), ("from_change", values[0])):
        terms = beta * (values[-1] - reference)
        np.testing.assert_allclose(found[column], np.add.reduceat(terms, [0, 1, 2, 4]), atol=1e-9)
    assert found.loc[ODD_NAME, "from_change"] != 0


def test_in_a_linear_model_the_regions_changes_add_up_to_the_scans(cox):
    scans = contributions(cox).set_index("input").loc["scans"]
    assert scans.from_change == pytest.approx(occlude(cox).table["change"].sum(), abs=1e-7)


def test_what_every_patients_scans_share_adds_nothing():
    study = small_study((16, 16)).with_settings(prediction={"landmarks": [18]}, evaluation={"test_fraction": 0})
    study = study.with_settings(privacy={"min_cell": 1})  # Otherwise the typical scan's features are rounded.
    records = small_records(study)
    records.scans[...] += 0.2 * records.visit_time[:, None, None, None]
    model = small_model(study, records)
    model = model.replace(predictor=model.predictor.replace(network=None))
    cases = [Case.of(model, records, patient, 18) for patient in np.flatnonzero(records.at_risk(18))]
    effects = np.array([next(_scans(case))[-2:] for case in cases])
    assert effects.std(0).min() > 0.05
    np.testing.assert_allclose(effects.mean(0), 0, atol=1e-3)


def test_large_and_small_values_have_no_exponent(cox):
    numeric = np.tile([1083130.0, 0.000012], (4, 1))
    found = contributions(replace(cox, history=replace(cox.history, numeric=numeric))).set_index("input")
    assert found.loc[["age", ODD_NAME], "value"].tolist() == ["1,083,130", "0.000012"]


def test_the_largest_comes_first(cox):
    assert contributions(cox)["contribution"].abs().is_monotonic_decreasing


def test_what_was_never_measured_adds_nothing(cox):
    history = cox.history
    blank = replace(
        history, numeric=history.numeric * np.nan, categorical=history.categorical * 0 - 1, scan_index=np.full(4, -1)
    )
    found = contributions(replace(cox, history=blank))
    assert len(found) == 5
    assert set(found["value"]) == {"missing"}
    assert not found["contribution"].any()
