"""Small made-up data sets in the formats that hospitals have."""

import csv
from datetime import date, timedelta

import nibabel
import numpy as np
import pytest

from surlon import UserError, load_study, read_records

STATED = {"patient": "id", "visit_time": "month", "time": "end", "event": "died", "time_unit": "months"}


def study_of(data=STATED, *, scans=None, landmarks=(6,), horizons=(12,), **changes):
    settings = {key: value for key, value in (data | changes).items() if value is not None}
    prediction = {"landmarks": landmarks, "horizons": horizons}
    return load_study({"data": settings, "scans": scans or {}, "prediction": prediction})


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_rows(path, rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def refusal(study, source, **options):
    with pytest.raises(UserError) as caught:
        read_records(study, source, **options)
    return str(caught.value)


def assert_same(one, other):
    for name in ("patients", "keys", "offsets", "visit_time", "numeric", "categorical", "time", "event"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name), err_msg=name)


def courses(patients, seed=0):
    """For each patient: a frailty, and the month and the diagnosis of every visit."""
    random = np.random.default_rng(seed)
    for _ in range(patients):
        frailty, state = random.normal(), int(random.random() < 0.7)
        visits = []
        for month in (0, 6, 12, 24, 36, 48)[: random.integers(4, 7)]:
            visits.append((month, ("CN", "MCI", "Dementia")[state]))
            state = min(state + (random.random() < 0.2 / (1 + np.exp(-2 * frailty)) + 0.05), 2)
        yield frailty, visits


def adni_table(path, patients=120, *, tadpole=False):
    from surlon.study.presets import preset_settings

    random = np.random.default_rng(1)
    columns = preset_settings("tadpole-mci-ad" if tadpole else "adnimerge-mci-ad")["numeric"]
    rows = []
    for number, (frailty, visits) in enumerate(courses(patients), start=1):
        start = date(2006, 1, 1) + timedelta(int(random.integers(900)))
        for (_, before), (month, diagnosis) in zip([visits[0], *visits], visits, strict=False):
            if tadpole:
                diagnosis = (diagnosis if before == diagnosis else f"{before} to {diagnosis}").replace("CN", "NL")
            row = {"RID": number, "PTID": f"002_S_{number:04}", "VISCODE": f"m{month:02}" if month else "bl"}
            row |= {"SITE": number % 3, "EXAMDATE": start + timedelta(month * 30), "DX": diagnosis}
            row |= {"DXCHANGE": 2} if tadpole else {}
            row |= {name: round(random.normal(20, 3), 1) for name in columns} | {
                "PTGENDER": ("Male", "Female")[number % 2]
            }
            row |= {"MMSE": round(26 - 2 * frailty + random.normal(), 1), "RAVLT_forgetting": -4 if number == 1 else 3}
            row |= {"FDG": (" " if month else -4) if tadpole else ""} if number == 1 else {}
            row |= {"ABETA": ">1700"} if number == 1 and not tadpole else {}
            rows.append(row)
    return write_rows(path, rows)


def blob(shape=(12, 14, 12), seed=0):
    """A smooth, lopsided lump on a dark background."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    lump = np.exp(-3 * (x**2 + y**2 + z**2) ** 2) * (2 + x + np.sin(5 * y) * np.cos(4 * z + x))
    return (100 * lump + np.random.default_rng(seed).random(shape)).astype(np.float32)


def save_volume(path, values, affine=None):
    """By default on a grid that covers the brain in MNI space."""
    if affine is None:
        affine = nibabel.affines.from_matvec(np.diag(np.divide((180, 216, 180), values.shape[:3])), (-85, -120, -78))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, affine), path)
    return path


def bids_and_caps(folder, patients=40):
    """The two folders as Clinica writes them."""
    bids, caps, participants = folder / "bids", folder / "caps", []
    for number, (frailty, visits) in enumerate(courses(patients)):
        subject, sessions = f"sub-{number:03}", []
        participants.append(
            {"participant_id": subject, "site": number % 2, "sex": "FM"[number % 3 > 0], "age_bl": 60 + number % 17}
        )
        for month, diagnosis in visits:
            session = f"ses-M{month:03}"
            sessions.append(
                {
                    "session_id": session,
                    "examination_date": date(2010, 1, 1) + timedelta(30 * month),
                    "diagnosis": diagnosis.replace("Dementia", "AD"),
                    "MMSE": "n/a" if month == 6 else round(26 - 2 * frailty, 1),
                }
            )
            if month <= 6:
                name, values = f"{subject}_{session}", blob(seed=number + month)
                save_volume(bids / subject / session / "anat" / f"{name}_T1w.nii.gz", values)
                write(bids / subject / session / "anat" / f"{name}_T1map.nii.gz", "not the scan")
                linear = caps / "subjects" / subject / session / "t1_linear"
                save_volume(linear / f"{name}_space-MNI152NLin2009cSym_desc-Crop_res-1x1x1_T1w.nii.gz", values)
                write(linear / f"{name}_space-MNI152NLin2009cSym_res-1x1x1_T1w.nii.gz", "not the scan")
        write_rows(bids / subject / f"{subject}_sessions.tsv", sessions, "\t")
    write_rows(bids / "participants.tsv", participants, "\t")
    return bids, caps
