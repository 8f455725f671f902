"""Occlusion maps: whether they find the regions that set the risk, and how fast they are made.

python -m benchmarks.occlusion truth|speed
"""

from collections import defaultdict
from collections.abc import Callable
from time import process_time

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu

from surlon.core.terminal import print_table
from surlon.data.cohort.roles import Selection
from surlon.explanation.case import Case
from surlon.explanation.masks import scores_by_whole_model
from surlon.explanation.occlusion import ALL_VISITS, maskings, occlude
from surlon.explanation.regions import Regions
from surlon.explanation.reuse import scores_by_reuse
from surlon.features.patches import Patching
from surlon.study.schema import Study
from surlon_sim.cohorts.atrophy import atrophy_cohort, atrophy_study
from surlon_sim.cohorts.brains import VOLUME_SIZE
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.cohorts.synthetic import SyntheticCohort
from surlon_sim.subsets import train_on

app = typer.Typer(add_completion=False)
_STUDIES: dict[str, tuple[Callable[..., Study], Callable[..., SyntheticCohort]]] = {
    "paper": (paper_study, paper_cohort),
    "atrophy": (atrophy_study, atrophy_cohort),
}


def held_out_cases(study: Study, cohort: SyntheticCohort) -> list[Case]:
    """Trains a model, and gives it every test patient who is at risk at the last landmark."""
    records, at = cohort.records(study), study.prediction.starts[-1]
    model = train_on(study, records.by_site(), Selection(role="train")).model
    tested = Selection(role="test").mask(records, study) & records.at_risk(at)
    return [Case.of(model, records, patient, at) for patient in np.flatnonzero(tested).tolist()]


def pixel_auc(effect: NDArray[np.float64], truth: NDArray[np.bool_]) -> float:
    """The chance that a pixel in a true region has a larger |effect| than one outside. A tie counts a half."""
    inside, outside = np.abs(effect[truth]), np.abs(effect[~truth])
    return mannwhitneyu(inside, outside, method="asymptotic").statistic / (len(inside) * len(outside))


@app.command()
def truth(seeds: int = 3, first_seed: int = 0, patients: int = 700, detail: int = 1) -> None:
    """Pixel AUC on test patients: the mean of each patient's own, and that of their mean map."""
    rows = []
    for name, (study_of, cohort_of) in _STUDIES.items():
        aucs = defaultdict(list)
        for seed in range(first_seed, first_seed + seeds):
            cohort = cohort_of(patients, seed)
            assert cohort.regions is not None
            found = [occlude(case, detail) for case in held_out_cases(study_of(seed=seed), cohort)]
            for kind in ("sensitivity", "effect"):
                maps = np.abs([getattr(each, kind)[ALL_VISITS] for each in found])
                own = np.mean([pixel_auc(each, cohort.regions) for each in maps])
                aucs[kind].append((own, pixel_auc(maps.mean(0), cohort.regions)))
        rows += [(name, kind, *map(_spread, np.array(each).T)) for kind, each in aucs.items()]
    print_table(f"Pixel AUC over {seeds} seeds", ["Study", "Map", "Each patient's map", "Mean map"], rows)


def _spread(values: NDArray[np.float64]) -> str:
    return f"{values.mean():.3f} ({values.min():.3f} to {values.max():.3f})"


@app.command()
def speed() -> None:
    """CPU time for all of a patient's maps, against the whole model on batches of masked copies."""
    torch.set_num_threads(1)
    # The time depends on the model's shape alone, so a brief training will do. It leaves a network on a linear
    # score at zero, which both methods skip.
    brief = {"training": {"max_steps": 1, "penalizer": 0.1, "l1_ratio": 0}}
    slices, volumes = paper_cohort(60), atrophy_cohort(40, size=VOLUME_SIZE)
    studies = [
        (paper_study(model={"smoothness": 16}, **brief), slices, 4),
        (paper_study(model={"smoothness": 16, "linear_path": False}, **brief), slices, 4),
        (paper_study(model={"preset": "paper"}, **brief), slices, 4),
        (paper_study(model={"kind": "cnn-lstm"}, **brief), slices, 4),
        (atrophy_study(VOLUME_SIZE, model={"smoothness": 16}, **brief), volumes, 1),
        (atrophy_study(VOLUME_SIZE, model={"smoothness": 16, "linear_path": False}, **brief), volumes, 1),
    ]
    rows = []
    for study, cohort, timed in studies:
        regions, seconds, apart = Regions.of(Patching.of(study), 1), np.zeros(2), 0.0
        cases = sorted(held_out_cases(study, cohort), key=lambda case: -len(case.scanned))[:timed]
        for case in cases:
            assert case.model.predictor.network is not None
            fills, scores = np.stack([masking.fills for masking in maskings(case)]), []
            for which, method in enumerate((scores_by_whole_model, scores_by_reuse)):
                start = process_time()
                scores.append(method(case, fills, regions))
                seconds[which] += (process_time() - start) / len(cases)
            apart = max(apart, np.abs(scores[0] - scores[1]).max())
        part = "linear score" if study.model.linear_path else "network"
        name = f"{study.model.preset or study.model.kind}, {part}, {' × '.join(map(str, study.scans.size))}"
        times = [f"{each:.3f}" for each in seconds]
        rows.append((name, len(fills) * len(regions), *times, f"{seconds[0] / seconds[1]:.1f}×", f"{apart:.0e}"))
    print_table("CPU seconds a patient", ["Model", "Masks", "Whole model", "Reuse", "Speed-up", "Difference"], rows)


if __name__ == "__main__":
    app()
