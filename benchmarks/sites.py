"""What sharing the same patients among more simulated sites costs, in CPU seconds.

python -m benchmarks.sites cox|network
"""

from collections.abc import Callable
from time import process_time

import numpy as np
import pandas as pd
import typer

from benchmarks.trips import cox_study
from benchmarks.workloads import exact_gradient
from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation.scaling import fit_scaling
from surlon.features.question import Ask
from surlon.questions.follow_up import count, shared_grid
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import LinearScorer
from surlon.study.schema import Study
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.in_process import federate
from surlon_sim.partitions import partition
from surlon_sim.simulation import simulate

app = typer.Typer(add_completion=False)

Step = Callable[[Ask, Study], Callable[[], object]]
_FEW, _COLUMNS = 4, 20
_FEWEST_STEPS, _MOST_STEPS = 5, 40
"""A site answers no more than its quota."""


def random_table(patients: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    inputs = random.normal(size=(patients, _COLUMNS))
    time = random.exponential(1000 * np.exp(-inputs @ random.normal(0, 0.2, _COLUMNS)))
    return pd.DataFrame(inputs).add_prefix("x").assign(time=np.ceil(time.clip(max=2000)), event=time < 2000)


def cox_step(ask: Ask, study: Study) -> Callable[[], object]:
    """Both trips of a step over every patient, with new weights each time."""
    scaling, edges = fit_scaling(ask, study, EVERYONE).scaling, shared_grid(ask, study)
    likelihood = PooledLikelihood.from_counts(ask, study, edges, [EVERYONE], count(ask, edges, [EVERYONE]))
    weights = np.zeros((1, 1, len(scaling.feature_mean)))

    def step() -> None:
        weights[:] -= likelihood.loss_and_gradient(LinearScorer(scalings=(scaling,), weights=weights))[1]

    return step


def _seconds(work: Callable[[], object]) -> float:
    began = process_time()
    work()
    return process_time() - began


def _compare(study: Study, records: Records, step_of: Step, sites: int, *, whole: bool) -> None:
    def of_a_step(own: Study) -> float:
        def median(step: Callable[[], object]) -> float:
            step()
            seconds = [_seconds(step)]
            while len(seconds) < _FEWEST_STEPS or (sum(seconds) < 1 and len(seconds) < _MOST_STEPS):
                seconds.append(_seconds(step))
            return float(np.median(seconds))

        return federate(own, partition(records, own), lambda federation, _: median(step_of(federation.ask, own)))

    studies = [study.with_settings(simulation={"sites": count}) for count in (_FEW, sites)]
    found = {"A step over every patient": list(map(of_a_step, studies))}
    if whole:
        simulate(studies[0].with_settings(training={"max_steps": 1}), data=records)  # For the imports.
        found["A whole study"] = [_seconds(lambda own=own: simulate(own, data=records)) for own in studies]  # type: ignore[misc]
    print_table(
        f"{study.model.kind}, {len(records):,} patients",
        ("CPU seconds", f"{_FEW} sites", f"{sites} sites", "Ratio"),
        [(name, f"{few:.4f}", f"{many:.4f}", f"{many / few:.1f}×") for name, (few, many) in found.items()],
    )


@app.command()
def cox(patients: int = 1000, sites: int = 100) -> None:
    """A table of 20 columns."""
    study = cox_study(table := random_table(patients))
    _compare(study, read_records(study, table), cox_step, sites, whole=True)


@app.command()
def network(patients: int = 1000, sites: int = 100, whole: bool = False, max_steps: int = 300) -> None:
    """The default model on the paper's simulation. `--whole` adds a whole study, which takes minutes."""
    study = paper_study(data={"site": None}, training={"max_steps": max_steps})
    _compare(study, paper_cohort(patients).records(study), exact_gradient, sites, whole=whole)


if __name__ == "__main__":
    app()
