"""Real and generated data through training and prediction, from a study alone."""

import nibabel
import numpy as np
import pandas as pd
import pytest

import surlon
from data.made_up import adni_table, bids_and_caps, study_of, write
from surlon.workflows.prediction import predict
from surlon_sim.simulation import simulate

FEW_EVENTS = {"privacy": {"min_cell": 1}}
"""For cohorts with fewer events than the default allows."""


def run(study, folder, **options):
    """Every patient gets rows, and the scored ones a probability."""
    brief = study.with_settings(training={"max_steps": 3, "penalizer": 0.1}, simulation={"sites": 2})
    simulate(brief, folder / "run", device="cpu")
    rows = predict(folder / "run" / "model", study.data.path, **options)
    scored = rows[~rows.status.str.startswith("unscored")]
    assert scored.survival.between(0, 1).all() and scored.risk_score.nunique() > 1
    return rows


REAL_TABLES = {
    "pbc/pbc2.csv": (
        312,
        {"patient": "id", "visit_time": "year", "time": "years", "event": "status2", "time_unit": "years"}
        | {"numeric": ["serBilir", "serChol"], "categorical": {"ascites": ["no", "yes"]}},
    ),
    "paquid/paquid.csv": (
        500,
        {"patient": "ID", "visit_time": "age", "origin": "age_init", "time": "agedem", "event": "dem"}
        | {"time_unit": "years", "numeric": ["MMSE", "IST", "age_init"]},
    ),
    "lung/lung.csv": (
        228,
        {"site": "inst", "time": "time", "event": "status", "event_values": [2], "censored_values": [1]}
        | {"time_unit": "days", "numeric": ["age", "meal.cal"], "categorical": {"sex": [1, 2]}},
    ),
}


@pytest.mark.parametrize("name", REAL_TABLES)
def test_real_tables_as_they_are(name, real_data, tmp_path):
    patients, data = REAL_TABLES[name]
    study = study_of(data, path=real_data / name, landmarks=[3], horizons=[180 if "lung" in name else 4])
    assert run(study, tmp_path).patient.nunique() == patients


@pytest.mark.parametrize("export", ["adnimerge", "tadpole"])
def test_adni_exports(export, tmp_path):
    path = adni_table(tmp_path / "adni.csv", tadpole=export == "tadpole")
    assert run(study_of({"preset": f"{export}-mci-ad"}, path=path), tmp_path).patient.nunique() == 120


@pytest.mark.parametrize("layout", ["bids", "caps"])
def test_folders(layout, tmp_path):
    bids, caps = bids_and_caps(tmp_path, 30)
    path, clinical = (bids, None) if layout == "bids" else (caps, bids)
    study = surlon.load_study(
        write(tmp_path / "s.toml", surlon.draft_study(path, patients=clinical, relative_to=tmp_path).text)
    )
    scans = {"align": False, "size": [16, 16]} if layout == "bids" else {"size": [16, 16, 16]}
    study = study.with_settings(scans=scans | {"method": "intensity"}, prediction={"landmarks": [6], "horizons": [12]})
    assert run(study.with_settings(**FEW_EVENTS), tmp_path, patients=clinical).patient.nunique() == 30


def test_the_x_ray_series(real_data, tmp_path):
    folder = real_data / "covid_cxr_longitudinal"
    table = pd.read_csv(folder / "data.csv", dtype={"patient_id": str, "image_id": str})
    table["day"] = -table.admission_offset
    table = table.dropna(subset="day")

    def latest(days):
        return days.groupby(table.patient_id).transform("max")

    death = latest(table.death_offset + table.day)
    table["died"] = death.notna()
    table["end"] = death.fillna(np.fmax(latest(table.day), latest(table.icu_release_offset + table.day))).clip(lower=0)
    table.to_csv(tmp_path / "visits.csv", index=False)
    study = study_of(
        path=tmp_path / "visits.csv",
        patient="patient_id",
        visit_time="day",
        time_unit="days",
        same_time="last",
        image=f"{folder}/png128/{{image_id}}.png",
        numeric=["crp_val", "ldh_val"],
        missing=["inf", "-inf"],
        landmarks=[2],
        horizons=[7],
    )
    assert run(study.with_settings(**FEW_EVENTS), tmp_path).patient.nunique() == table.patient_id.nunique()


def test_middle_slices_of_real_volumes_with_made_up_outcomes(real_data, tmp_path):
    for number, path in enumerate(sorted((real_data / "ms_longitudinal_t1").glob("*/*.nii.gz"))):
        image = nibabel.load(path)
        middle = image.shape[2] // 2
        nibabel.save(image.slicer[:, :, middle : middle + 1], tmp_path / f"{number}.nii")
    rows = [(n, 6 * visit, 8 + n, n % 3 > 0, f"{n % 2 * 2 + visit}.nii") for n in range(40) for visit in (0, 1)]
    pd.DataFrame(rows, columns=["id", "month", "end", "died", "scan"]).to_csv(tmp_path / "visits.csv")
    study = study_of(path=tmp_path / "visits.csv", image="scan", scans={"normalise": "all"})
    assert len(run(study.with_settings(training={"l1_ratio": 0}), tmp_path)) == 40
