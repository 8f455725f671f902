"""The round trips of a default study, by question. A deployed run makes the same ones, greetings included.

python -m benchmarks.trips table|tables|scans
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import typer
from sksurv import datasets

from benchmarks.real_tables import tcga_study
from surlon.core.terminal import print_table
from surlon.data.study_file import load_study
from surlon.protocol.messages import Request
from surlon.study.schema import Study
from surlon_server.transport import Transport
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.simulation import simulate

app = typer.Typer(add_completion=False)

_OF_SCIKIT_SURVIVAL = "whas500", "gbsg2", "veterans_lung_cancer", "aids", "flchain"


def trips_of(run: Callable[[], object]) -> list[list[str]]:
    """The names of the requests in each round trip that `run` makes."""
    trips, round_trip = [], Transport.round_trip

    def noted(transport: Transport, requests: Sequence[Request]) -> object:
        trips.append([request.header.question or request.header.kind for request in requests])
        return round_trip(transport, requests)

    with patch.object(Transport, "round_trip", noted):
        run()
    return trips


def cox_study(table: pd.DataFrame, **data: Any) -> Study:
    """Every other column is an input, and the horizon is the median follow-up."""
    inputs = table.drop(columns=["time", "event"])
    levels = {name: sorted(inputs[name].dropna().unique()) for name in inputs.select_dtypes(exclude="number")}
    columns = {"numeric": list(inputs.select_dtypes("number")), "categorical": levels}
    return load_study(
        {
            "data": {"time": "time", "event": "event", "time_unit": "days"} | columns | data,
            "model": {"kind": "cox"},
            "prediction": {"landmarks": [0], "horizons": [float(table["time"].median())]},
        }
    )


def public_table(name: str) -> pd.DataFrame:
    inputs, outcomes = getattr(datasets, f"load_{name}")()
    event, time = (outcomes[field] for field in outcomes.dtype.names)
    # FLCHAIN's `chapter` is the cause of death.
    return inputs.drop(columns="chapter", errors="ignore").assign(time=time, event=event)


def _studies(folder: Path | None) -> Iterator[tuple[str, Study, pd.DataFrame]]:
    for name in _OF_SCIKIT_SURVIVAL:
        yield name, cox_study(table := public_table(name)), table
    if folder is None:
        return
    study, table = tcga_study(folder)
    yield "Fed-TCGA-BRCA", study.with_settings(model={"kind": "cox"}), table
    table = pd.read_csv(folder / "r_survival" / "mgus2.csv").drop(columns="id").rename(columns={"etime": "time"})
    codes = {"event_values": ["pcm"], "competing_values": ["death"], "censored_values": ["censor"]}
    yield "mgus2, competing events", cox_study(table, **codes, time_unit="months"), table


def _by_question(title: str, trips: list[list[str]]) -> None:
    counts = Counter(", ".join(dict.fromkeys(names)) for names in trips)
    totals = f"{len(trips)} round trips for {sum(map(len, trips))} requests"
    print_table(f"{title}: {totals}", ("Trips", "Requests that travel together"), [row[::-1] for row in counts.items()])


@app.command()
def table(name: str = "whas500") -> None:
    """`cox` on one of scikit-survival's tables."""
    rows = public_table(name)
    _by_question(name, trips_of(lambda: simulate(cox_study(rows), data=rows)))


@app.command()
def tables(folder: Path | None = None) -> None:
    """`cox` on scikit-survival's tables. FOLDER adds FLamby's fed_tcga_brca/, and R's r_survival/mgus2.csv."""
    rows = []
    for name, study, own in _studies(folder):
        trips = trips_of(lambda: simulate(study, data=own))  # noqa: B023
        rows.append((name, len(own), len(study.data.inputs), sum(map(len, trips)), len(trips)))
    print_table("A default cox study, with evaluation", ("Table", "Rows", "Inputs", "Requests", "Round trips"), rows)


@app.command()
def scans(patients: int = 700, seed: int = 0) -> None:
    """The default model on the paper's simulation. `seed` draws another cohort."""
    records = paper_cohort(patients, seed).records(study := paper_study())
    _by_question("The paper's simulation", trips_of(lambda: simulate(study, data=records)))


if __name__ == "__main__":
    app()
