"""An empirical lower bound on ε, from a coordinator that spends a whole plan on finding canary patients.

python -m benchmarks.privacy_audit
"""

from itertools import cycle
from math import log
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import typer
from numpy.typing import NDArray
from opacus.accountants.analysis.gdp import eps_from_mu
from scipy.stats import beta, norm

from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import EVERYONE
from surlon.data.study_file import load_study
from surlon.estimation.checkpoint import Checkpoint
from surlon.features.design import Design
from surlon.privacy import noise
from surlon.questions.allocation import budget_of, worst_epsilon
from surlon.questions.bounded import BoundedQuestion
from surlon.questions.clipped_moments import ClippedMoments
from surlon.questions.gradients import LinearGradient
from surlon.questions.plan import plan_of, private_plan
from surlon.study.schema import Study
from surlon_server.federation import Federation
from surlon_sim.in_process import federate

CANARIES, _OTHERS = 200, 50
SITES, COLLUDING = 4, 1
"""Where the noise is shared."""
_WRONG_ONCE_IN = 1000
_COLUMNS = [f"x{index}" for index in range(CANARIES)]


class LowerBound(NamedTuple):
    """Each holds with a confidence of 99.9%."""

    any_mechanism: float
    """From the attack's two error rates alone."""
    gaussian: float
    """If the trade-off between them is that of Gaussian noise, as the plan says. It is much tighter."""


def canary_study(epsilon: float, *, shared: bool = False) -> Study:
    data = {"time": "time", "event": "event", "time_unit": "years", "numeric": _COLUMNS}
    privacy = {"epsilon": epsilon, "expected_patients": 200, "bounds": dict.fromkeys(_COLUMNS, (-1, 1))}
    return load_study(
        {
            "data": data,
            "model": {"kind": "cox"},
            "prediction": {"landmarks": [0], "horizons": [1]},
            "evaluation": {"test_fraction": 0},
            "privacy": privacy | {"colluding_sites": COLLUDING if shared else None},
        }
    )


def _attack(study: Study, present: NDArray[np.bool_], sites: int) -> NDArray[np.float64]:
    """For each canary, how much of it the site's answers hold: 1 if it is there and 0 if not, plus noise.

    A canary has an early event, and a huge value in a column of its own in which everyone else has 0.
    """
    values = np.vstack([1e6 * np.eye(CANARIES)[present], np.zeros((_OTHERS, CANARIES))])
    table = pd.DataFrame(values, columns=_COLUMNS).assign(
        time=np.linspace(0.1, 3, len(values)), event=np.arange(len(values)) < present.sum()
    )
    zeros, ones = np.zeros(CANARIES), np.ones(CANARIES)
    gradient = LinearGradient(
        selection=EVERYONE,
        purpose="relevance",
        scaling=Design.blank(study).scaling,
        scale=ones,
        coefficients=zeros,
        log_hazard=plan_of(study).blank_hazard().log_hazard - 50,
    )
    moments = ClippedMoments(selection=EVERYONE, centre=zeros, gain=ones, group=np.zeros(CANARIES, np.int64))
    probes: list[tuple[BoundedQuestion, float]] = [
        (moments, moments.MEAN_PART),
        (gradient, -1),
        (gradient.replace(purpose="linear score"), -1),
    ]

    def job(federation: Federation, _: Checkpoint) -> NDArray[np.float64]:
        found, precision = np.zeros(CANARIES), 0.0
        for question, share in probes:
            release = private_plan(study).release(question.planned_stage(), EVERYONE)
            effect = share * release.sensitivity
            for step in range(release.answers):
                found += federation.ask(question.replace(step=step))[:CANARIES] * effect / release.noise**2
                precision += (effect / release.noise) ** 2
        return found / precision

    records = read_records(study, table)
    nobody = {f"site {number}": records.take(np.zeros(0, np.int64)) for number in range(1, sites)}
    return federate(study, {"site": records} | nobody, job)


def audit(epsilon: float, runs: int, noise_factor: float = 1, colluders: int | None = None) -> LowerBound:
    """Each run tosses a coin for each canary. `noise_factor` below 1 is a fault that the audit should catch.

    With `colluders` the noise is shared, and so many sites in fact hand theirs to the coordinator.
    """
    study, sites = canary_study(epsilon, shared=colluders is not None), 1 if colluders is None else SITES
    present = np.random.default_rng(0).random((runs, CANARIES)) < 0.5
    is_honest = cycle(site < sites - (colluders or 0) for site in range(sites))

    def faulty(values: NDArray[np.float64], deviation: float) -> NDArray[np.float64]:
        return noise.with_noise(values, deviation * noise_factor * next(is_honest))

    with patch("surlon.privacy.release.with_noise", faulty):
        guessed = np.array([_attack(study, coins, sites) for coins in present]) > 0.5
    # Clopper and Pearson's upper limits on the rates of false alarms and of misses.
    alarms, misses = (
        beta.ppf(1 - 0.5 / _WRONG_ONCE_IN, wrong.sum() + 1, (~wrong).sum())
        for wrong in (guessed[~present], ~guessed[present])
    )
    delta, mu = budget_of(study).delta, -norm.ppf(alarms) - norm.ppf(misses)
    ratio = max((1 - delta - misses) / alarms, (1 - delta - alarms) / misses, 1)
    return LowerBound(log(ratio), eps_from_mu(mu=mu, delta=delta) if mu > 1e-3 else 0)


def main(runs: int = 20) -> None:
    alone = [(1, 1, None), (3, 1, None), (8, 1, None), (3, 0.5, None), (3, 0, None)]
    shared = [(3, 1, COLLUDING), (8, 1, COLLUDING), (3, 0.5, COLLUDING), (3, 1, SITES - 1)]
    rows = []
    for epsilon, factor, colluders in alone + shared:
        worst = colluders == SITES - 1
        claim = worst_epsilon(canary_study(epsilon, shared=True), SITES) if worst else epsilon
        sharing = "no" if colluders is None else f"{colluders} of {SITES} collude"
        rows.append((claim, sharing, f"{factor:.0%}", *(f"{b:.2f}" for b in audit(epsilon, runs, factor, colluders))))
    header = "Claimed ε", "Shared", "Noise", "Lower bound, any mechanism", "Lower bound, Gaussian"
    print_table(f"{runs * CANARIES:,} canaries", header, rows)


if __name__ == "__main__":
    typer.run(main)
