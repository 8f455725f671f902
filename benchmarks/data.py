"""Reading data: a large table, many small scans or 1 mm volumes, and the speed and accuracy of registration.

python -m benchmarks.data table|small-scans|volumes|registration
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import nibabel
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import tomli_w
import typer
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.processes import COST_COLUMNS, run_surlon
from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read_records
from surlon.data.scans.alignment import place_first, place_later, target_of
from surlon.data.scans.sampling import Sampler
from surlon.data.scans.series import read_scan
from surlon.data.scans.template import read_mni152, template_target
from surlon.data.scans.volumes import Volume
from surlon.study.scans import ScanSettings
from surlon_sim.cohorts.paper import STUDY_FILE, paper_cohort
from surlon_sim.cohorts.writing import synthesise

app = typer.Typer(add_completion=False)
_VISITS_EACH = 4
_DISTINCT_VOLUMES = 12


def _command(folder: Path, *arguments: str) -> list[str]:
    """What one `surlon` command costs, start-up included."""
    return run_surlon(folder, " ".join(arguments)).cells()


def _visits(rows: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    patient = np.arange(rows) // _VISITS_EACH
    count = patient[-1] + 1
    return {
        "id": np.char.add("P", patient.astype(str)),
        "site": patient % 4,
        "month": 6 * (np.arange(rows) % _VISITS_EACH),
        "end": (19 + random.exponential(30, count)).round(2)[patient],
        "died": random.integers(0, 2, count)[patient],
    }


def _study(folder: Path, inputs: dict[str, object], scans: dict[str, object]) -> None:
    roles = {"patient": "id", "site": "site", "visit_time": "month", "time": "end", "event": "died"}
    data = {"path": "visits.csv", "time_unit": "months", **roles, **inputs}
    study = {"data": data, "scans": scans, "prediction": {"landmarks": [12, 18], "horizons": [12, 24]}}
    (folder / "study.toml").write_text(tomli_w.dumps(study))


def _in_three_forms(visits: pa.Table) -> pa.Table:
    """Each column on one of a visit's three rows, which REDCap's name of the event ties together."""
    names = [name for name in visits.column_names if name != "id"]
    visits = visits.append_column("redcap_event_name", visits["month"])
    forms = [visits.select(["id", "redcap_event_name", *names[form::3]]) for form in range(3)]
    return pa.concat_tables(forms, promote_options="default")


@app.command()
def table(rows: int = 1_000_000) -> None:
    """`surlon check` and `init` on 17 columns in shuffled rows, beside pandas reading and sorting the same file."""
    random = np.random.default_rng(0)
    numeric = {f"x{number}": random.normal(50, 10, rows).round(2) for number in range(10)}
    levels = {"sex": ["female", "male"], "stage": ["I", "II", "III", "IV"]}
    columns = _visits(rows, random) | {name: random.choice(each, rows) for name, each in levels.items()}
    columns |= {name: pa.array(values, mask=random.random(rows) < 0.1) for name, values in numeric.items()}
    results = []
    with TemporaryDirectory() as name:
        folder = Path(name)
        path = folder / "visits.csv"
        pyarrow.csv.write_csv(pa.table(columns).take(random.permutation(rows)), path)
        _study(folder, {"numeric": list(numeric), "categorical": levels}, {})
        for label, job in (
            ("read_records", lambda: read_records(folder / "study.toml")),
            (
                "pandas: read and sort, no checks",
                lambda: pd.read_csv(path, dtype={"id": str}).sort_values(["id", "month"]),
            ),
        ):
            start, used = perf_counter(), process_time()
            job()
            results.append([label, f"{perf_counter() - start:.2f}", f"{process_time() - used:.2f}", ""])
        results.append(["surlon check", *_command(folder, "check", "study.toml")])
        results.append(["surlon init", *_command(folder, "init", "visits.csv", "--out", "draft.toml")])
        path.write_text(path.read_text().replace(",", ";").replace(".", ","))
        results.append(["surlon check, decimal commas", *_command(folder, "check", "study.toml")])
        pyarrow.csv.write_csv(
            _in_three_forms(pa.table(columns)[: rows // 3]).take(random.permutation(rows // 3 * 3)), path
        )
        results.append(["surlon check, three rows a visit", *_command(folder, "check", "study.toml")])
    print_table(f"{rows:,} rows", ["Job", *COST_COLUMNS], results)


@app.command()
def small_scans(patients: int = 3000) -> None:
    """`surlon check` on 64 × 64 scans, about three a patient: as `.npy` files, and as gzipped NIfTI in BIDS."""
    results = []
    with TemporaryDirectory() as name:
        arrays, bids = Path(name) / "arrays", Path(name) / "bids"
        paper_cohort(patients, last_visit=18).write(arrays)
        (arrays / "study.toml").write_text(STUDY_FILE)
        synthesise("atrophy", bids, patients=patients)
        for folder, pattern in ((arrays, "*.npy"), (bids, "*_T1w.nii.gz")):
            files = f"{len(list(folder.rglob(pattern))):,} {pattern}"
            results += [[f"{files}, {cache}", *_command(folder, "check", "study.toml")] for cache in ("new", "again")]
    print_table("surlon check", ["Job", *COST_COLUMNS], results)


@app.command()
def volumes(visits: int = 2000, whole: bool = False) -> None:
    """Prepare and train on 1 mm volumes in template space. A few noisy copies of the template go by many names."""
    random = np.random.default_rng(0)
    template = read_mni152()
    with TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(visits):
            path = folder / f"{number}.nii.gz"
            if number < _DISTINCT_VOLUMES:
                noisy = 4 * template.values + random.normal(0, 20, template.values.shape) * (template.values > 0)
                nibabel.save(nibabel.Nifti1Image(noisy.astype(np.int16), template.affine), path)
            else:
                path.hardlink_to(folder / f"{random.integers(_DISTINCT_VOLUMES)}.nii.gz")
        pd.DataFrame(_visits(visits, random) | {"scan": range(visits)}).to_csv(folder / "visits.csv", index=False)
        _study(folder, {"image": "{scan}.nii.gz"}, {"volume": whole})
        results = [
            ["surlon simulate, empty cache", *_command(folder, "simulate", "study.toml", "--out", "run")],
            ["surlon check, from the cache", *_command(folder, "check", "study.toml")],
        ]
    print_table(f"{visits:,} visits", ["Job", *COST_COLUMNS], results)


@app.command()
def registration(scans: list[Path]) -> None:
    """Register each scan, then a copy turned by up to 10° and shifted by up to 10 mm on each axis inside its grid."""
    random, settings = np.random.default_rng(0), ScanSettings()
    target = template_target(settings)
    brain = target.region.volume
    points = nibabel.affines.apply_affine(np.linalg.inv(target.box) @ brain.affine, np.argwhere(brain.values))
    results = []
    for path in scans:
        start = process_time()
        volume = read_scan(str(path))
        assert isinstance(volume, Volume)
        placement = place_first(Sampler(volume), settings)
        seconds = process_time() - start
        turn = Rotation.from_euler("xyz", random.uniform(-10, 10, 3), degrees=True).as_matrix()
        move = nibabel.affines.from_matvec(turn, random.uniform(-10, 10, 3))
        to_source = np.linalg.inv(move @ volume.affine) @ volume.affine
        moved = Sampler(Volume(ndimage.affine_transform(volume.values, to_source, order=1), volume.affine))
        errors = [
            np.linalg.norm(nibabel.affines.apply_affine(found.box - move @ placement.box, points), axis=1)
            for found in (
                place_later(moved, target_of(Sampler(volume), placement, settings), settings),
                place_first(moved, settings),
            )
        ]
        shown = [f"{error.mean():.2f} / {error.max():.2f}" for error in errors]
        results.append([f"{path.parent.name}/{path.name}", f"{seconds:.1f}", f"{placement.fit:.2f}", *shown])
    header = ["Scan", "CPU seconds", "Fit", "Error by the first scan", "Error by the template"]
    print_table("Registration; errors in mm over the brain, mean / worst", header, results)


if __name__ == "__main__":
    app()
