from dataclasses import replace

import numpy as np
import pytest

from explanation.small import ODD_NAME, small_model, small_records, small_study
from surlon.explanation.case import Case
from surlon.explanation.contributions import contributions
from surlon.explanation.occlusion import occlude
from surlon.models.table import table_values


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


def test_in_a_linear_model_the_regions_add_up_to_the_scans(cox):
    scans, maps = contributions(cox).set_index("input").loc["scans"], occlude(cox).table
    np.testing.assert_allclose([scans.contribution, scans.from_change], maps[["all_visits", "change"]].sum(), atol=1e-7)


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
