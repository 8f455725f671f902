"""Registration of real heads, judged by label maps that it never sees, and of the same heads made harder.

python -m benchmarks.registration heads|stress FOLDER

FOLDER holds `t1/` and `labels/` with files of the same names, labelled as by MUSE: above 1 is brain. The figures in
the docs are of IXI (brain-development.org, CC BY-SA 3.0).
"""

from collections.abc import Callable
from pathlib import Path
from time import process_time

import numpy as np
import typer
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from surlon.core.terminal import print_table
from surlon.data.scans.alignment import place_first, place_later, target_of
from surlon.data.scans.sampling import Matrix, Sampler, grid_in, lengths, scaling
from surlon.data.scans.series import read_scan
from surlon.data.scans.template import MNI152_BOX, template_target
from surlon.data.scans.volumes import Volume
from surlon.study.scans import ScanSettings

app = typer.Typer(add_completion=False)
_MISPLACED_MM = 5
_FEWEST_VOXELS = 20
_LABELS = 256
_LATERAL_VENTRICLES = (49, 50, 51, 52)


def _read(path: Path) -> Volume:
    volume = read_scan(str(path))
    assert isinstance(volume, Volume)
    return volume


def _centroids(labels: Volume, box: Matrix) -> NDArray[np.float64]:
    """(labels, 3) in the template's space, folded about the midline: a few maps mix up left and right labels."""
    brain = labels.values > 1
    points = apply_affine(MNI152_BOX @ np.linalg.inv(box) @ labels.affine, np.argwhere(brain))
    points[:, 0] = np.abs(points[:, 0])
    label = labels.values[brain].astype(int)
    count = np.bincount(label, minlength=_LABELS)
    sums = np.column_stack([np.bincount(label, axis, _LABELS) for axis in points.T])
    return sums / np.where(count < _FEWEST_VOXELS, np.nan, count)[:, None]


def _dice(labels: Volume, box: Matrix) -> float:
    template = template_target(ScanSettings()).sampler.volume
    own = template.values > template.values.max() / 4
    brain = Sampler(Volume((labels.values > 1).astype(np.float32), labels.affine))
    theirs = brain.on(box @ np.linalg.inv(MNI152_BOX) @ template.affine, own.shape) > 0.5
    return float(2 * (own & theirs).sum() / (own.sum() + theirs.sum()))


@app.command()
def heads(folder: Path, registration: str = "multistart") -> None:
    """A head's error is the mean distance of its structures' centroids from their medians over all the heads."""
    settings = ScanSettings.model_validate({"registration": registration})
    paths = sorted((folder / "t1").iterdir())
    measures, centroids = [], []
    for path in paths:
        scan, labels = Sampler(_read(path)), _read(folder / "labels" / path.name)
        start = process_time()
        placement = place_first(scan, settings)
        measures.append((process_time() - start, placement.fit, _dice(labels, placement.box)))
        centroids.append(_centroids(labels, placement.box))
    seconds, fit, dice = np.transpose(measures)
    found = np.array(centroids)[:, np.isfinite(centroids).all(axis=2).any(axis=0)]
    error = np.nanmean(np.linalg.norm(found - np.nanmedian(found, axis=0), axis=2), axis=1)
    columns = {"Fit": fit, "Error, mm": error, "Dice": dice, "CPU seconds": seconds}
    rows = [[name, *(f"{x:.3f}" for x in np.percentile(each, (0, 50, 95, 100)))] for name, each in columns.items()]
    title = f"{len(paths)} heads, of which {np.sum(fit < settings.min_fit)} fail"
    print_table(title, ["", "Lowest", "Median", "95%", "Highest"], rows)
    worst = [[paths[i].name, *(f"{each[i]:.3f}" for each in columns.values())] for i in np.argsort(-error)[:12]]
    print_table("The largest errors", ["Head", *columns], worst)


class _Harder:
    """Changes to one head. Each gives the new scan, and the map from the old scan's space to the new one's."""

    def __init__(self, head: Volume, labels: Volume, random: np.random.Generator) -> None:
        self.head, self.labels, self.random = head, labels.values, random
        brain = np.argwhere(self.labels > 1)
        self.low, self.high = brain.min(axis=0), brain.max(axis=0)
        self.centre = apply_affine(head.affine, brain.mean(axis=0))

    def _with(self, values: NDArray[np.floating], regrid: Matrix | None = None) -> tuple[Volume, Matrix]:
        affine = self.head.affine if regrid is None else self.head.affine @ regrid
        return Volume(values.astype(np.float32), affine), np.eye(4)

    def repositioned(self, volume: Volume, move: Matrix) -> tuple[Volume, Matrix]:
        """Shifted by the header, so that taking a scan as it lies is never the answer."""
        shift = scaling(1, self.random.choice((-1, 1), 3) * self.random.uniform(20, 150, 3))
        return Volume(volume.values, shift @ volume.affine), shift @ move

    def turned(self, *degrees: float) -> tuple[Volume, Matrix]:
        """Pitch, roll and yaw, each to a random side, inside the same grid."""
        turn = Rotation.from_euler("xyz", self.random.choice((-1, 1), 3) * degrees, degrees=True).as_matrix()
        move = from_matvec(turn, self.centre - turn @ self.centre)
        to_source = np.linalg.inv(move @ self.head.affine) @ self.head.affine
        return self._with(ndimage.affine_transform(self.head.values, to_source, order=1))[0], move

    def resized(self, factor: float) -> tuple[Volume, Matrix]:
        return Volume(self.head.values, scaling(factor) @ self.head.affine), scaling(factor)

    def longer_neck(self) -> tuple[Volume, Matrix]:
        """The lowest 4 cm, mirrored to and fro for 12 cm."""
        slices = round(40 / lengths(self.head.affine)[2])
        neck = np.pad(self.head.values[..., :slices], ((0, 0), (0, 0), (3 * slices, 0)), "symmetric")
        return self._with(np.dstack([neck, self.head.values[..., slices:]]), scaling(1, (0, 0, -3 * slices)))

    def cut(self, bottom: float, top: float) -> tuple[Volume, Matrix]:
        """Without this many millimetres of the brain."""
        thickness = lengths(self.head.affine)[2]
        first, last = self.low[2] + round(bottom / thickness), self.high[2] - round(top / thickness)
        return self._with(self.head.values[..., first : last + 1], scaling(1, (0, 0, first)))

    def shaded(self, ratio: float) -> tuple[Volume, Matrix]:
        """A smooth random field, whose highest value in the brain is `ratio` times its lowest."""
        field = self.random.normal(size=(3, 3, 3))
        field = ndimage.zoom(field, np.divide(self.head.values.shape, 3), order=2, mode="nearest")
        return self._with(self.head.values * ratio ** (field / np.ptp(field[self.labels > 1])))

    def noisy(self, share: float) -> tuple[Volume, Matrix]:
        """Rician, as a share of the brain's median."""
        noise = self.random.normal(0, share * np.median(self.head.values[self.labels > 1]), (2, *self.labels.shape))
        return self._with(np.hypot(self.head.values + noise[0], noise[1]))

    def finer(self) -> tuple[Volume, Matrix]:
        scan = Sampler(self.head)
        shape = np.round(lengths(scan.box)).astype(int).tolist()
        return Volume(scan.on(grid_in(scan.box, shape), shape), grid_in(scan.box, shape)), np.eye(4)

    def thicker(self, axis: int) -> tuple[Volume, Matrix]:
        """Three slices in one."""
        kept = ndimage.uniform_filter1d(self.head.values, 3, axis).take(range(1, self.labels.shape[axis], 3), axis)
        return self._with(kept, scaling(1 + 2 * np.eye(3)[axis], np.eye(3)[axis]))

    def stripped(self) -> tuple[Volume, Matrix]:
        return self._with(self.head.values * (self.labels > 0))

    def atrophied(self) -> tuple[Volume, Matrix]:
        ventricles = np.isin(self.labels, _LATERAL_VENTRICLES)
        wider = ndimage.distance_transform_edt(~ventricles, lengths(self.head.affine)) <= 6
        return self._with(np.where(wider, np.median(self.head.values[ventricles]), self.head.values))

    def like_t2(self) -> tuple[Volume, Matrix]:
        """Inside the skull, dark becomes bright."""
        white = np.percentile(self.head.values[self.labels > 1], 90)
        inverted = np.maximum(1.4 * white - self.head.values, 0)
        return self._with(np.where(self.labels > 0, inverted, self.head.values / 2))


_CHANGES: dict[str, Callable[[_Harder], tuple[Volume, Matrix]]] = {
    "Pitch 30°": lambda head: head.turned(30, 0, 0),
    "Roll 25°": lambda head: head.turned(0, 25, 0),
    "Yaw 25°": lambda head: head.turned(0, 0, 25),
    "20° about each axis": lambda head: head.turned(20, 20, 20),
    "A tenth smaller": lambda head: head.resized(0.9),
    "A tenth larger": lambda head: head.resized(1.1),
    "12 cm more neck": _Harder.longer_neck,
    "Top 15 mm of the brain cut": lambda head: head.cut(0, 15),
    "Bottom 40 mm of the brain cut": lambda head: head.cut(40, 0),
    "Bias field of 2 to 1": lambda head: head.shaded(2),
    "Noise of 10%": lambda head: head.noisy(0.1),
    "1 mm voxels": _Harder.finer,
    "6 mm axial slices": lambda head: head.thicker(2),
    "6 mm sagittal slices": lambda head: head.thicker(0),
    "No skull": _Harder.stripped,
    "Ventricles 6 mm wider all round": _Harder.atrophied,
    "Contrast like T2": _Harder.like_t2,
}


@app.command()
def stress(
    folder: Path, registration: str = "multistart", first: int = 1, every: int = 12, later: bool = False
) -> None:
    """How far each change moves a head's placement, as a first visit or, with --later, as a later one."""
    settings = ScanSettings.model_validate({"registration": registration})
    brain = template_target(settings).region.volume
    points = apply_affine(np.linalg.inv(MNI152_BOX) @ brain.affine, np.argwhere(brain.values)[::20])
    # A later visit is registered rigidly, so it cannot change size.
    changes = {name: change for name, change in _CHANGES.items() if not (later and name.startswith("A tenth"))}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in changes}
    paths = sorted((folder / "t1").iterdir())[first::every]
    for seed, path in enumerate(paths):
        head = _Harder(_read(path), _read(folder / "labels" / path.name), np.random.default_rng(seed))
        original = place_first(Sampler(head.head), settings)
        target = target_of(Sampler(head.head), original, settings)
        for name, change in changes.items():
            volume, move = head.repositioned(*change(head))
            found = place_later(Sampler(volume), target, settings) if later else place_first(Sampler(volume), settings)
            error = np.linalg.norm(apply_affine(found.box - move @ original.box, points), axis=1).mean()
            results[name].append((found.fit, error))
    rows = []
    for name, pairs in results.items():
        fit, error = np.transpose(pairs)
        counts = np.sum(fit < settings.min_fit), np.sum(error > _MISPLACED_MM)
        rows.append([name, *map(str, counts), f"{fit.min():.2f}", f"{np.median(error):.2f} / {error.max():.2f}"])
    header = ["Change", "Below min_fit", f"Off by {_MISPLACED_MM} mm", "Lowest fit", "Error, median / worst"]
    print_table(f"{len(paths)} heads; errors are means over the brain, in mm", header, rows)


if __name__ == "__main__":
    app()
