"""A synthetic cohort of brains, written as NIfTI files in a BIDS folder."""

import json
from pathlib import Path

import nibabel
import numpy as np
from numpy.typing import NDArray

from surlon_sim.cohorts.synthetic import SyntheticCohort

_ID = "participant_id"


def write_bids(cohort: SyntheticCohort, folder: Path) -> None:
    """The true regions and each patient's true risk go under derivatives/truth."""
    truth = folder / "derivatives" / "truth"
    truth.mkdir(parents=True)
    for home, name, kind in ((folder, "Synthetic brains", "raw"), (truth, "True risk and regions", "derivative")):
        description = {"Name": name, "BIDSVersion": "1.9.0", "DatasetType": kind, "GeneratedBy": [{"Name": "surlon"}]}
        (home / "dataset_description.json").write_text(json.dumps(description, indent=1), encoding="utf-8")
    patients = cohort.visits.drop_duplicates(_ID).drop(columns="month")
    patients.to_csv(folder / "participants.tsv", sep="\t", index=False)
    patients[[_ID]].assign(log_hazard_ratio=cohort.risk).to_csv(truth / "participants.tsv", sep="\t", index=False)
    assert cohort.regions is not None
    _save(cohort, cohort.regions.astype(np.uint8), truth / "regions_mask.nii.gz")
    for patient, visits in cohort.visits.groupby(_ID):
        sessions = visits[["month"]].assign(session_id=[f"ses-{number + 1:02}" for number in range(len(visits))])
        for row, session in sessions["session_id"].items():
            _save(cohort, cohort.scans[row], folder / patient / session / "anat" / f"{patient}_{session}_T1w.nii.gz")
        sessions[["session_id", "month"]].to_csv(folder / patient / f"{patient}_sessions.tsv", sep="\t", index=False)


def _save(cohort: SyntheticCohort, scan: NDArray[np.generic], path: Path) -> None:
    image = nibabel.Nifti1Image(scan if scan.ndim == 3 else scan[::-1].T[:, None], cohort.affine)
    image.set_sform(cohort.affine, "mni")
    image.header.set_xyzt_units("mm")
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
