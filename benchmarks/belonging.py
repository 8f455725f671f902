"""Whether a check tells scans that belong from those that do not: other people's heads, and parts of heads.

python -m benchmarks.belonging people|parts FOLDER WORK

FOLDER holds `t1/` and `labels/` with files of the same names, labelled as by MUSE. The figures in the docs are of IXI
(brain-development.org, CC BY-SA 3.0). WORK keeps the scans that are made from them, and what was measured.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import typer
from nibabel.affines import apply_affine
from scipy import ndimage

from surlon.core.terminal import print_table, unwatched
from surlon.data.scans.prepared import Quality
from surlon.data.scans.preparing import VisitFiles, prepare_scans
from surlon.data.scans.sampling import lengths, scaling
from surlon.data.scans.series import read_scan
from surlon.data.scans.volumes import Volume
from surlon.study.scans import ScanSettings
from surlon_sim.cohorts.rescans import Head, Protocol, save_scan

app = typer.Typer(add_completion=False)
_VENTRICLES = (4, 49, 50, 51, 52)
_WIDER_VENTRICLES, _LOST_TISSUE, _DISTORTION_MM = 0.4, 0.05, 1.0
"""Two logs of volume, as after some years of dementia, and a root mean square."""


class Rescan(NamedTuple):
    protocol: Protocol
    aged: bool = False
    """With atrophy, and another scanner's distortion."""
    thick_axis: int | None = None
    like_t2: bool = False


RESCANS = {
    "Another scanner, noise of 8%": Rescan(Protocol(1.4, 1, 0.08)),
    "6 mm slices": Rescan(Protocol(0.8), thick_axis=2),
    "Contrast like T2": Rescan(Protocol(), like_t2=True),
    "Atrophy and distortion": Rescan(Protocol(), aged=True),
    "All but T2 at once": Rescan(Protocol(1.25, 1, 0.05), aged=True, thick_axis=0),
}


def _read(path: Path) -> Volume:
    volume = read_scan(str(path))
    assert isinstance(volume, Volume)
    return volume


def _labels(head: Path) -> Volume:
    return _read(head.parent.parent / "labels" / head.name)


def _rescanned(head: Path, how: Rescan, random: np.random.Generator) -> Volume:
    volume, labels, displacement = _read(head), _labels(head).values, None
    if how.like_t2:
        inverted = np.maximum(1.4 * np.percentile(volume.values[labels > 1], 90) - volume.values, 0)
        volume = Volume(np.where(labels > 0, inverted, volume.values / 2), volume.affine)
    source = Head(volume)
    if how.aged:
        loss = np.where(np.isin(labels, _VENTRICLES), -_WIDER_VENTRICLES, _LOST_TISSUE * (labels > 1))
        along = [np.cos(np.pi * np.outer(np.arange(3), np.linspace(0, 1, n))) for n in labels.shape]
        bent = np.einsum("abcd,ai,bj,ck->ijkd", random.normal(size=(3, 3, 3, 3)), *along, optimize=True)
        bent *= _DISTORTION_MM / np.sqrt(bent[labels > 1].var(axis=0).sum()) / lengths(volume.affine)
        displacement = source.displacement(loss.astype(np.float32)) + bent.astype(np.float32)
    scan = source.scan(displacement, how.protocol, random)
    if (axis := how.thick_axis) is None:
        return scan
    thick = ndimage.uniform_filter1d(scan.values, 3, axis).take(range(1, labels.shape[axis], 3), axis)
    return Volume(thick, scan.affine @ scaling(1 + 2 * np.eye(3)[axis], np.eye(3)[axis]))


def follow_ups(heads: list[Path], work: Path) -> Iterator[tuple[Path, dict[str, Path]]]:
    """Each head with a rescan of its own, and with the other head whose brain is nearest to it in size and shape."""
    brains = (apply_affine(labels.affine, np.argwhere(labels.values > 1)[::10]) for labels in map(_labels, heads))
    sizes = np.sqrt([np.linalg.eigvalsh(np.cov(points.T)) for points in brains])
    work.mkdir(parents=True, exist_ok=True)
    for number, head in enumerate(heads):
        name, how = list(RESCANS.items())[kind := number % len(RESCANS)]
        if not (own := work.resolve() / f"rescan{kind}-{head.name}").exists():
            save_scan(_rescanned(head, how, np.random.default_rng(list(head.name.encode()))), own)
        other = heads[np.linalg.norm(sizes - sizes[number], axis=1).argsort()[1]]
        yield head, {name: own, "Another person": other}


def _checked(pairs: list[tuple[Path, ...]], method: str) -> pd.DataFrame:
    """A row for each scan of these patients: its measures, and why it failed."""
    visits = [VisitFiles(patient, (str(path),)) for patient, paths in enumerate(pairs) for path in paths]
    prepared = prepare_scans(visits, 1, ScanSettings.model_validate({"method": method}), unwatched)
    causes = [prepared.errors[row].kind if row in prepared.errors else "" for row in range(len(visits))]
    files = [Path(visit.paths[0]).name for visit in visits]
    return pd.DataFrame(prepared.quality, columns=Quality._fields).assign(file=files, cause=causes)


def _report(title: str, scans: pd.DataFrame, measures: list[str]) -> None:
    rows = []
    for case, own in scans.groupby("case", sort=False):
        ranges = (f"{own[name].min():.2f} to {own[name].max():.2f}".replace("nan to nan", "") for name in measures)
        verdicts = (f"{count} {cause or 'pass'}" for cause, count in own["cause"].value_counts().items())
        rows.append([str(case), str(len(own)), *ranges, ", ".join(verdicts)])
    print_table(title, ["", "Scans", *measures, "Verdicts"], rows)


@app.command()
def people(folder: Path, work: Path, method: str = "morphometry") -> None:
    """Every head as a first scan, then its own rescan and another person. The limit was set on the first half."""
    heads = sorted((folder / "t1").resolve().iterdir())
    for half in (1, 0):
        cases = list(follow_ups(heads[half::2], work))
        scans = _checked([(head, *later.values()) for head, later in cases], method)
        scans["case"] = [case for _, later in cases for case in ("First scan", *later)]
        scans.to_csv(work / f"people-{half}.csv", index=False)
        _report(("First half", "Second half")[half], scans, ["fit", "sameness", "change"])


@app.command()
def parts(folder: Path, work: Path, every: int = 35, method: str = "morphometry") -> None:
    """Heads without a share of their brain's extent, on one side."""
    cuts = {"Top": (2, True), "Bottom": (2, False), "Left": (0, False), "Front": (1, True)}
    cases, work = [], work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    for head in sorted((folder / "t1").iterdir())[::every]:
        volume, brain = _read(head), np.argwhere(_labels(head).values > 1)
        for (side, (axis, at_end)), share in product(cuts.items(), (0.1, 0.35, 0.7)):
            edge = round(brain[:, axis].min() + np.ptp(brain[:, axis]) * (1 - share if at_end else share))
            kept = range(edge) if at_end else range(edge, volume.values.shape[axis])
            if not (path := work / f"{side}{share}-{head.name}").exists():
                affine = volume.affine @ scaling(1, np.eye(3)[axis] * kept[0])
                save_scan(Volume(volume.values.take(kept, axis), affine), path)
            cases.append((f"{side} {share:.0%}", path, np.isin(brain[:, axis], kept).mean()))
    names, paths, true = zip(*cases, strict=True)
    scans = _checked([(path,) for path in paths], method).assign(case=names, true=true)
    scans.to_csv(work / "parts.csv", index=False)
    _report("Parts of heads", scans, ["true", "coverage"])


if __name__ == "__main__":
    app()
