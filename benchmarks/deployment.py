"""Three real sites on loopback, with TLS and masks: an empty round trip, and a whole study over slow links.

python -m benchmarks.deployment trip|study
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import typer

from benchmarks.deployment_stock import stock_round_trips
from benchmarks.relay import Relay
from surlon.core.terminal import print_table
from surlon.protocol.messages import Terms
from surlon.protocol.roster import roster_hash
from surlon.questions.follow_up import FollowUpReach
from surlon.study.hashing import study_hash
from surlon_server.deployed import run_deployed
from surlon_server.federation import Federation
from surlon_server.link.grid import LinkGrid
from surlon_server.progress import all_progress
from surlon_server.transport import Transport
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.loopback import LoopbackFederation, edit_toml, write_three_hospitals

app = typer.Typer(add_completion=False)


@contextmanager
def running(patients: int, delay: float = 0) -> Iterator[LoopbackFederation]:
    """The paper's simulation at three sites that have approved it, each `delay` seconds from the coordinator."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory()))
        federation = LoopbackFederation(root, write_three_hospitals(paper_cohort(patients), root))
        if delay:
            relay = stack.enter_context(closing(Relay(federation.port, delay)))
            for site in federation.sites.values():
                edit_toml(site.settings_file, network={"proxy": relay.url})
        stack.enter_context(closing(federation))
        federation.approve(paper_study())
        federation.start()
        yield federation


def own_round_trips(trips: int) -> list[float]:
    """The smallest real question, which is masked, stored and audited like any other."""
    study, seconds = paper_study(), []
    with running(100) as sites, closing(LinkGrid(sites.server)) as grid:
        roster = roster_hash(sites.server.federation().sites)
        terms = Terms(study=study_hash(study), roster=roster, run=secrets.token_hex(16))
        federation = Federation(study, terms, Transport(grid, grid.sites))
        for _ in range(1 + trips):
            began = perf_counter()
            federation.ask(FollowUpReach())
            seconds.append(perf_counter() - began)
    return seconds[1:]


@app.command()
def trip(trips: int = 200, stock_trips: int = 5) -> None:
    own = own_round_trips(trips)
    with TemporaryDirectory() as root:
        stock = stock_round_trips(Path(root), 3, stock_trips)
    print_table(
        f"An empty round trip to three sites: {median(stock) / median(own):.0f}× faster than stock",
        ("Node", "Trips", "Median ms", "90th percentile ms"),
        [
            (name, len(seconds), *(f"{1000 * value:.0f}" for value in np.percentile(seconds, [50, 90])))
            for name, seconds in (("stock SuperNode", stock), ("surlon", own))
        ],
    )


@app.command()
def study(patients: int = 700, delay_ms: float = 50) -> None:
    """`delay_ms` is added each way."""
    with running(patients, delay_ms / 1000) as sites:
        began = perf_counter()
        run_deployed(sites.server.path, paper_study(), sites.root / "run")
        seconds, (run,) = perf_counter() - began, all_progress(sites.server)
    megabytes = (f"{size / len(sites.sites) / 1e6:.0f}" for size in (run.bytes_sent, run.bytes_received))
    print_table(
        f"The paper's simulation, {patients} patients at three sites, {delay_ms:g} ms of delay each way",
        ("Seconds", "Round trips", "Mean trip ms", "MB to a site", "MB from a site"),
        [(f"{seconds:.0f}", run.trips, f"{1000 * run.trip_seconds / run.trips:.0f}", *megabytes)],
    )


if __name__ == "__main__":
    app()
