"""Default settings on real heads: how well they predict, and how well they measure change.

python -m benchmarks.heads atrophy|age|scanner|change|race FOLDER WORK

FOLDER holds `participants.csv` (`MRID`, `Age`), and `t1/` and `labels/` with a file for each head, labelled as by MUSE.
The figures in the docs are of IXI (brain-development.org, CC BY-SA 3.0). WORK keeps the scans that are made from them.
"""

import os
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
from numpy.typing import NDArray
from scipy import ndimage

from surlon.core.arrays import Floats
from surlon.core.terminal import print_table
from surlon.data.scans.cache import ScanCache
from surlon.data.scans.sampling import Sampler, grid_in
from surlon.data.scans.series import Recipe, Series, read_scan
from surlon.data.scans.volumes import Volume
from surlon.study.scans import CHANGE, ScanSettings
from surlon_sim import simulate
from surlon_sim.cohorts.rescans import Head, Protocol, save_scan
from surlon_sim.partitions import skewed_sites

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
REGIONS = {"temporal": (31, 32, 47, 48, 116, 117, 170, 171), "frontal": (143, 205)}
"""Both medial temporal lobes; the left middle and inferior frontal gyri."""
SCANNERS = (Protocol(0.8, 0, 0.02), Protocol(1, 0.9, 0.03), Protocol(1.25, 1.4, 0.015))
_RESCAN = Protocol(noise=0.03)
_YEARLY_LOSS, _YEARLY_SPREAD, _RISK_SPREAD = 0.03, 0.015, 0.9
_TRAINING, _MEAN_MONTHS, _HORIZON, _LANDMARK = 100, 60, 36, 15
Settings = Annotated[list[str] | None, typer.Option("--scans", help="A key of [scans] as key=value, in TOML.")]


def _read(path: Path) -> Volume:
    volume = read_scan(str(path))
    assert isinstance(volume, Volume)
    return volume


def _heads(folder: Path) -> list[Path]:
    return sorted((folder / "t1").resolve().iterdir())


def _region(head: Path, name: str) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    """Its voxels, and from 0 to 1 the share of the loss at each place."""
    inside = np.isin(_read(head.parent.parent / "labels" / head.name).values, REGIONS[name])
    return inside, np.minimum(ndimage.gaussian_filter(inside.astype(np.float32), 1.5) / 0.6, 1)


def _rescanned(
    head: Path, work: Path, name: str, loss: Callable[[], NDArray[np.float32]] | None, protocol: Protocol
) -> Path:
    if not (path := work.resolve() / f"{name}-{head.name}").exists():
        work.mkdir(parents=True, exist_ok=True)
        source, random = Head(_read(head)), np.random.default_rng(list(path.name.encode()))
        save_scan(source.scan(source.displacement(loss()) if loss else None, protocol, random), path)
    return path


def _shrunk(head: Path, work: Path, region: str, loss: float) -> Path:
    return _rescanned(head, work, region, lambda: _region(head, region)[1] * np.float32(loss), _RESCAN)


def _paces(heads: int, region: str) -> tuple[Floats, Floats, Floats]:
    """Each head's standardised pace, the month of its second scan, and its loss by then."""
    random = np.random.default_rng(list(region.encode()))
    pace, month = random.standard_normal(heads), random.uniform(10, 14, heads).round(1)
    return pace, month, (_YEARLY_LOSS + _YEARLY_SPREAD * pace) * month / 12


def expected_auc(score: Floats, risk: Floats) -> float:
    """Over all the outcomes that these patients could have, which takes the luck out of a small test set."""
    case = -np.expm1(-np.exp(risk) * _HORIZON / _MEAN_MONTHS)
    pairs = np.outer(case, 1 - case) * (1 - np.eye(len(risk)))
    return float((pairs * (1 + np.sign(score[:, None] - score)) / 2).sum() / pairs.sum())


def _studies(title: str, visits: pd.DataFrame, risk: Floats, repeats: int, scans: list[str] | None) -> None:
    """`visits` has `patient` from 0, `hospital`, `month` and `scan`. Each repeat has new outcomes and a new split."""
    landmark, rows = _LANDMARK * bool(visits["month"].any()), []
    columns = {"patient": "patient", "visit_time": "month", "site": "hospital", "image": "scan"}
    study: dict[str, Any] = {
        "data": columns | {"time": "followup", "event": "event", "time_unit": "months"},
        "scans": tomllib.loads("\n".join(scans or ())),
        "prediction": {"landmarks": [landmark], "horizons": [_HORIZON]},
        "evaluation": {"test_fraction": 0},
    }
    for seed in range(repeats):
        random = np.random.default_rng([seed, 14])
        onset = random.exponential(_MEAN_MONTHS, len(risk)) / np.exp(risk)
        leaving, own = np.minimum(random.exponential(250, len(risk)), 96), visits["patient"]
        table = visits.assign(followup=landmark + np.minimum(onset, leaving)[own], event=(onset < leaving)[own])
        trains = random.permutation(len(risk))[own] < _TRAINING
        model = simulate(study | {"seed": seed}, data=table[trains], device="cpu").model
        scored = model.predict(table[~trains]).dropna(subset="risk_score")
        score, truth = scored["risk_score"].to_numpy(), risk[scored["patient"].astype(int)]
        rows.append((expected_auc(truth, truth), expected_auc(score, truth), len(score)))
    true, found, tested = np.transpose(rows)
    gap = true - found
    figures = true.mean(), found.mean(), found.min(), found.max(), gap.mean(), gap.std(ddof=1) / repeats**0.5, gap.max()
    header = ["True AUC", "AUC", "Lowest", "Highest", "Gap", "Its error", "Largest gap"]
    print_table(f"{title}: {repeats} studies, {tested.mean():.0f} test heads", header, [[f"{x:.3f}" for x in figures]])


def _one_scan(paths: list[Path]) -> pd.DataFrame:
    patient = np.arange(len(paths))
    return pd.DataFrame({"patient": patient, "hospital": patient % 3, "month": 0.0, "scan": list(map(str, paths))})


def _aged(folder: Path) -> tuple[list[Path], Floats]:
    """The heads whose age is known, and the risk that it sets."""
    ages = pd.read_csv(folder / "participants.csv", index_col="MRID")["Age"].dropna().sort_index()
    risk = _RISK_SPREAD * (ages - ages.mean()) / ages.std()
    return [(folder / "t1" / f"{name}.nii.gz").resolve() for name in ages.index], risk.to_numpy()


@app.command()
def atrophy(folder: Path, work: Path, region: str = "temporal", repeats: int = 10, scans: Settings = None) -> None:
    """The pace at which one region shrinks between two scans, a year apart, sets the risk."""
    heads = _heads(folder)
    pace, month, loss = _paces(len(heads), region)
    first = _one_scan([_rescanned(head, work, "first", None, _RESCAN) for head in heads])
    later = _one_scan([_shrunk(head, work, region, lost) for head, lost in zip(heads, loss, strict=True)])
    visits = pd.concat([first, later.assign(month=month)], ignore_index=True)
    _studies(region, visits, _RISK_SPREAD * pace, repeats, scans)


@app.command()
def age(folder: Path, repeats: int = 10, scans: Settings = None) -> None:
    """The real age sets the risk, and the model has each real scan alone."""
    heads, risk = _aged(folder)
    _studies("age", _one_scan(heads), risk, repeats, scans)


@app.command()
def scanner(folder: Path, work: Path, repeats: int = 10, scans: Settings = None) -> None:
    """Three hospitals have unlike scanners. The risk goes with the hospital alone, and then with age alone.

    In the last case the hospitals' patients also differ in age.
    """
    heads, by_age = _aged(folder)
    site = np.arange(len(heads)) % len(SCANNERS)
    paths = [_rescanned(head, work, f"site{at}", None, SCANNERS[at]) for head, at in zip(heads, site, strict=True)]
    _studies("hospital", _one_scan(paths), np.array([1.1, -1.1, 0])[site], repeats, scans)
    _studies("age", _one_scan(paths), by_age, repeats, scans)
    site = skewed_sites(by_age, [1] * len(SCANNERS), np.random.default_rng(0).uniform(0, 4, len(heads)))
    paths = [_rescanned(head, work, f"site{at}", None, SCANNERS[at]) for head, at in zip(heads, site, strict=True)]
    means = ", ".join(f"{by_age[site == at].mean():.2f}" for at in range(len(SCANNERS)))
    _studies(f"age, mean risks {means}", _one_scan(paths).assign(hospital=site), by_age, repeats, scans)


def _measured(first: Path, later: Path, regions: list[NDArray[np.bool_]], on_first: bool = True) -> list[float]:
    """The mean log Jacobian in the whole brain, and in regions on the voxels of one of the two scans."""
    settings = ScanSettings(method="morphometry")
    series = Series(Recipe(settings, ScanCache()))
    located = [series.locate(str(path)) for path in (first, later)][not on_first]
    assert isinstance(located, tuple)
    channels = series.prepare(str(later)).channels.reshape(-1, *settings.shape)
    grid = grid_in(located[1].box, settings.shape)
    weights = [Sampler(Volume(each.astype(np.float32), located[0].affine)).on(grid, settings.shape) for each in regions]
    whole = channels[CHANGE].sum() / np.count_nonzero(channels[CHANGE])
    return [whole, *(np.average(channels[CHANGE], weights=each) for each in weights)]


def _cases(folder: Path, work: Path, region: str, heads: int) -> Iterator[tuple[Path, Path, NDArray[np.bool_], float]]:
    """A real scan, the same head shrunk, the region, and its true change in log volume."""
    every = _heads(folder)
    for head, loss in zip(every[-heads:], _paces(len(every), region)[2][-heads:], strict=True):
        inside, share = _region(head, region)
        yield head, _shrunk(head, work, region, loss), inside, -loss * share[inside].mean()


def _agreement(true: Floats, found: Floats) -> list[str]:
    slope, intercept = np.polyfit(true, found, 1)
    error = np.sqrt(np.mean((found - true) ** 2))
    return [f"{np.corrcoef(true, found)[0, 1]:.3f}", f"{slope:.2f}", f"{intercept:.2%}", f"{error:.2%}"]


_AGREEMENT = ["r", "Slope", "Intercept", "RMS error"]


@app.command()
def change(folder: Path, work: Path, heads: int = 30) -> None:
    """Measured against true change. The first scan is the real one, so only the second has been interpolated."""
    rows, biases = [], dict[str, list[list[float]]]()
    for region in REGIONS:
        cases = list(_cases(folder, work, region, heads))
        found = np.array([_measured(head, later, [inside]) for head, later, inside, _ in cases])
        rows.append([region, *_agreement(np.array([case[3] for case in cases]), found[:, 1])])
    for (head, later, inside, _), forward in zip(cases, found, strict=True):
        unchanged = _rescanned(head, work, "first", None, _RESCAN)
        biases.setdefault("No change", []).append(_measured(head, unchanged, [inside]))
        biases.setdefault("Forward plus swapped", []).append(forward + _measured(later, head, [inside], False))
    print_table(f"{heads} heads", ["Region", *_AGREEMENT], rows)
    spreads = [
        [name, *(f"{x.mean():.3%} ± {x.std():.3%}" for x in np.transpose(each))] for name, each in biases.items()
    ]
    print_table("What should be 0: mean ± SD", ["Pairs", "Whole brain", region], spreads)


@app.command()
def race(folder: Path, work: Path, heads: int = 12) -> None:
    """From two files to a log Jacobian, beside ANTsPy's N4 and SyN, each on one thread. It needs `antspyx`."""
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    import ants

    def by_ants(first: Path, later: Path, inside: NDArray[np.bool_]) -> float:
        fixed, moving = (ants.n4_bias_field_correction(ants.image_read(str(path))) for path in (first, later))
        # After a rigid start. An affine one would take away some of the change.
        rigid = ants.registration(fixed, moving, "Rigid", outprefix=f"{scratch}/rigid")["fwdtransforms"][0]
        warp = ants.registration(fixed, moving, "SyNOnly", rigid, outprefix=f"{scratch}/syn")["fwdtransforms"][0]
        jacobian = ants.create_jacobian_determinant_image(fixed, warp, do_log=True)
        ants.image_write(jacobian, f"{scratch}/jacobian.nii")
        return float(_read(Path(scratch, "jacobian.nii")).values[inside].mean())

    cases, rows = list(_cases(folder, work, "temporal", heads)), []
    ways = {"surlon": lambda first, later, inside: _measured(first, later, [inside])[1], "ANTsPy": by_ants}
    with TemporaryDirectory() as scratch:
        os.environ["SURLON_CACHE"] = scratch
        seconds, found = np.zeros((2, 2, heads))
        for number, case in enumerate(cases):
            for way, measure in enumerate(ways.values()):
                began = perf_counter()
                found[way, number] = measure(*case[:3])
                seconds[way, number] = perf_counter() - began
    for name, own, values in zip(ways, seconds, found, strict=True):
        rows.append([name, f"{np.median(own):.1f}", *_agreement(np.array([case[3] for case in cases]), values)])
    print_table(f"{heads} pairs", ["", "Seconds a pair", *_AGREEMENT], rows)


if __name__ == "__main__":
    app()
