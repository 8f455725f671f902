import sys

import numpy as np
import pytest

import surlon
from surlon.core.errors import UserError
from surlon.models.predictor import build_network
from surlon_sim.cohorts.adnimerge import TITLES, adnimerge_cohort, adnimerge_study
from surlon_sim.comparison.ablations import ablations_of
from surlon_sim.comparison.forecasters import evaluate_forecaster
from surlon_sim.comparison.references import LIBRARY_MODELS
from surlon_sim.comparison.variants import Variant, reference_variants
from training import small

STUDY = small.study(model={"kind": "promise"}, prediction={"landmarks": [4]})


@pytest.fixture(scope="module")
def patients():
    return [surlon.read_records(STUDY, small.table(300, seed)) for seed in (0, 1)]


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_a_reference_model_ranks_and_predicts_better_than_chance(name, patients, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (variant,) = reference_variants(Variant("first"), [f"{name}-last"], [])
    study, (training, test) = variant.applied_to(STUDY), patients
    found = evaluate_forecaster(study, variant.fit(study, training), test, training)
    assert found.find("harrell_c", 4).value > 0.65
    assert found.mean("brier") < found.mean("reference_brier")
    assert not list(tmp_path.iterdir())


def test_a_missing_library_names_the_extra(patients, monkeypatch):
    monkeypatch.setitem(sys.modules, "sksurv.ensemble", None)
    with pytest.raises(UserError, match=r"surlon\[reference\]"):
        reference_variants(Variant("first"), ["forest"], [])[0].fit(STUDY, patients[0])


def test_each_ablation_changes_one_setting_and_keeps_the_users_others():
    study = STUDY.with_settings(model={"width": 8, "promise": {"periods": 2, "focal_weight": 0}})

    def flat(model):
        return model.model_dump(exclude={"promise", "options"}) | model.promise.model_dump() | model.options

    variants = ablations_of(study, Variant("promise"))
    assert len(variants) == 11 and "no focal loss" not in [variant.name for variant in variants]
    for changed in (variant.applied_to(study) for variant in variants):
        assert len(flat(changed.model).items() - flat(study.model).items()) == 1
        build_network(changed, 0)
    with pytest.raises(UserError, match="--models promise"):
        ablations_of(small.study(), Variant("first"))


@pytest.mark.parametrize("conversion", TITLES)
def test_the_made_up_cohorts_true_risk_is_what_its_table_shows(conversion):
    cohort, study = adnimerge_cohort(8000, 5, only=conversion), adnimerge_study(conversion)
    found = evaluate_forecaster(study, cohort, cohort.records(study))
    assert found.mean("calibration_error") < 0.02
    assert found.mean("observed_over_expected") == pytest.approx(1, abs=0.05)


def test_the_written_example_reads_back_through_its_presets(tmp_path):
    cohort = adnimerge_cohort(200)
    cohort.write(tmp_path)
    assert ">1700" in (tmp_path / "ADNIMERGE.csv").read_text()
    read = {name: surlon.read_records(surlon.load_study(tmp_path / f"{name}.toml")) for name in TITLES}
    assert sum(map(len, read.values())) == 200
    np.testing.assert_allclose(read["mci-ad"].numeric, cohort.records(adnimerge_study()).numeric)
