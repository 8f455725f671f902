"""The in-process engine against Ray: `python -m benchmarks.scale_out`."""

from time import perf_counter

import typer

from surlon.core.terminal import print_table
from surlon.study.schema import Study
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.comparison.running import compare
from surlon_sim.comparison.sources import SyntheticSource
from surlon_sim.scale_out.engine import IN_PROCESS, RAY
from surlon_sim.simulation import simulate


def _simulate(study: Study, patients: int, engine: str) -> tuple[list[str], object]:
    records, seen = paper_cohort(patients).records(study), []

    def watch(stage: str, done: int, total: int, loss: float | None = None) -> None:
        if "network" in stage:
            seen.append(perf_counter())

    began = perf_counter()
    run = simulate(study, data=records, device="cpu", engine=engine, watch=watch)
    step = (seen[-1] - seen[1]) / (len(seen) - 2)
    return [f"{perf_counter() - began:.1f}", f"{1000 * step:.0f}"], run.metrics.to_csv()


def _compare(study: Study, patients: int, engine: str) -> tuple[list[str], object]:
    began = perf_counter()
    comparison = compare(study, data=SyntheticSource(paper_cohort, patients), folds=4, device="cpu", engine=engine)
    return [f"{perf_counter() - began:.1f}", ""], comparison.metrics.to_csv()


def main(patients: int = 700, steps: int = typer.Option(60, min=3)) -> None:
    training = {"max_steps": steps, "patience": steps, "penalizer": 0.05, "l1_ratio": 0}
    study, rows = paper_study(training=training, model={"smoothness": 16}), []
    for name, job in {"simulate, 4 sites": _simulate, "compare, 4 folds": _compare}.items():
        (times, expected), (ray_times, found) = (job(study, patients, engine) for engine in (IN_PROCESS, RAY))
        rows += [[name, IN_PROCESS, *times, ""], [name, RAY, *ray_times, "yes" if found == expected else "no"]]
    print_table(
        f"{patients} patients, {steps} steps", ["Job", "Engine", "Total, s", "A step, ms", "Same metrics"], rows
    )


if __name__ == "__main__":
    typer.run(main)
