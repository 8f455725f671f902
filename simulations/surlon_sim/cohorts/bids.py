"""A synthetic cohort of brains, written as NIfTI files in a BIDS folder."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon_sim.cohorts.synthetic import SyntheticCohort

_ID = "participant_id"


def write_bids(cohort: SyntheticCohort, folder: Path) -> None:
    """The true regions go under derivatives/truth."""
    for row, path in write_tables(cohort.visits, cohort.risk, folder).items():
        _save(cohort, cohort.scans[row], path)
    assert cohort.regions is not None
    _save(cohort, cohort.regions.astype(np.uint8), folder / "derivatives" / "truth" / "regions_mask.nii.gz")


def write_tables(visits: pd.DataFrame, risk: NDArray[np.float64], folder: Path) -> dict[int, Path]:
    """Everything but the scans, with each patient's true risk under derivatives/truth. Returns each row's scan path."""
    truth = folder / "derivatives" / "truth"
    truth.mkdir(parents=True)
    for home, name, kind in ((folder, "Synthetic brains", "raw"), (truth, "True risk and regions", "derivative")):
        description = {"Name": name, "BIDSVersion": "1.9.0", "DatasetType": kind, "GeneratedBy": [{"Name": "surlon"}]}
        (home / "dataset_description.json").write_text(json.dumps(description, indent=1), encoding="utf-8")
    patients = visits.drop_duplicates(_ID).drop(columns="month")
    patients.to_csv(folder / "participants.tsv", sep="\t", index=False)
    patients[[_ID]].assign(log_hazard_ratio=risk).to_csv(truth / "participants.tsv", sep="\t", index=False)
    paths = {}
    for patient, own in visits.groupby(_ID):
        sessions = own[["month"]].assign(session_id=[f"ses-{number + 1:02}" for number in range(len(own))])
        for row, session in sessions["session_id"].items():
            paths[row] = folder / patient / session / "anat" / f"{patient}_{session}_T1w.nii.gz"
            paths[row].parent.mkdir(parents=True)
        sessions[["session_id", "month"]].to_csv(folder / patient / f"{patient}_sessions.tsv", sep="\t", index=False)
    return paths


def _save(cohort: SyntheticCohort, scan: NDArray[np.generic], path: Path) -> None:
    image = nibabel.Nifti1Image(scan if scan.ndim == 3 else scan[::-1].T[:, None], cohort.affine)
    image.set_sform(cohort.affine, "mni")
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)
