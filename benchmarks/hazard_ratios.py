"""Hazard ratios at the default min_cell: coverage, the size and power of the tests, false flags, and speed.

python -m benchmarks.hazard_ratios coverage|score|speed
"""

from collections import defaultdict
from dataclasses import dataclass
from time import process_time
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

import surlon
from surlon.core.arrays import Floats
from surlon.core.terminal import print_table, unwatched
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation.between_sites import loss_within_sites
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.fit import fit_model
from surlon.estimation.hazard_ratios import analyse, finer_grid, hazard_ratios
from surlon.estimation.job import Job
from surlon.features.covariates import AnalysisSet, Covariates, causes_of
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.questions.within_sites import score_test
from surlon.study.schema import Study
from surlon.survival.hazard_ratios import HazardRatios, Z
from surlon.survival.outcome import Outcome

TRUTH = {"event": np.array([0.7, -0.4, 0, 0.5]), "competing": np.array([0.3, 0.5, -0.3, 0])}
SITES, YEARS = 3, 10
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@dataclass(frozen=True)
class Design:
    """Three correlated normal inputs and a binary one, a Weibull hazard, and uniform censoring over ten years."""

    patients: int = 1000
    competing: bool = False
    entry: bool = False
    landmarks: tuple[float, ...] = (0,)
    recurrent: bool = False
    fading: bool = False
    """The binary input has twice its effect for three years, and none later."""
    site_ratio: float = 1
    """Of the baseline hazard, from each site to the next."""
    confounded: bool = False
    """The binary input's share is 30%, 50% and 70% at the three sites."""

    def study(self, columns: int = 4) -> Study:
        data: dict[str, Any] = {"patient": "id", "event": "status", "time_unit": "years"}
        data |= {"numeric": [f"x{at}" for at in range(columns)]}
        data |= {"visit_time": "start", "stop": "stop"} if self.recurrent else {"time": "time"}
        data |= {"entry": "entry"} if self.entry else {}
        data |= {"event_values": ["1"], "censored_values": ["0"], "competing_values": ["2"]} if self.competing else {}
        prediction = {"landmarks": self.landmarks, "horizons": [5]}
        return surlon.load_study({"data": data, "model": {"kind": "cox"}, "prediction": prediction})

    def sites(self, seed: int, columns: int = 4) -> list[Records]:
        random, n = np.random.default_rng(seed), self.patients
        site = random.integers(SITES, size=n)
        x = 0.8 * random.normal(size=(n, columns)) + 0.6 * random.normal(size=(n, 1))
        x[:, 3] = random.random(n) < 0.5 + 0.2 * (site - 1) * self.confounded
        level, end = self.site_ratio ** (site - 1.0), random.uniform(1, YEARS, n)
        records = self._episodes(random, x, level, end) if self.recurrent else self._one_event(random, x, level, end)
        seen = records.outcome.time > (0 if records.entry is None else records.entry)
        return [records.take(np.flatnonzero(seen & (site == own))) for own in range(SITES)]

    def _one_event(self, random: np.random.Generator, x: Floats, level: Floats, end: Floats) -> Records:
        rate, clock = 0.05 * level * np.exp(x[:, :4] @ TRUTH["event"]), random.exponential(size=len(x))
        clock = clock / rate
        if self.fading:
            early, turn = np.exp(TRUTH["event"][3] * x[:, 3]), 3**1.3
            clock = np.where(clock < turn * early, clock / early, turn + (clock - turn * early) * early)
        other = random.exponential(size=len(x)) / (0.07 * np.exp(x[:, :4] @ TRUTH["competing"]))
        times = np.stack([end, clock ** (1 / 1.3), other if self.competing else end + 1]).round(6) + 1e-6
        cause, entry = times.argmin(0), random.uniform(-1, 4, len(x)).clip(0).round(6) if self.entry else None
        return _records(
            np.arange(len(x)),
            np.zeros(len(x)),
            x,
            Outcome(times.min(0).round(9), cause == 1, cause == 2 if self.competing else None, entry),
        )

    def _episodes(self, random: np.random.Generator, x: Floats, level: Floats, end: Floats) -> Records:
        """Events recur under a gamma frailty of variance 1. The first input is measured anew every two years."""
        patient, piece = np.nonzero(np.arange(0, YEARS, 2) < end[:, None])
        x, start = x[patient], 2 * piece.astype(np.float64)
        x[:, 0] += 0.5 * random.normal(size=len(x))
        length, level = np.minimum(end[patient] - start, 2), (level * random.exponential(size=len(end)))[patient]
        row = np.repeat(np.arange(len(x)), random.poisson(0.1 * level * np.exp(x @ TRUTH["event"]) * length))
        stop = np.append(start[row] + length[row] * random.random(len(row)), start + length).round(9)
        event, row = np.arange(len(stop)) < len(row), np.append(row, np.arange(len(x)))
        order = np.lexsort((stop, row))
        row, stop, event = row[order], stop[order], event[order]
        patient = patient[row]
        start = np.where(np.diff(patient, prepend=-1) == 0, np.roll(stop, 1), 0)
        first = end.round(9)
        np.minimum.at(first, patient[event], stop[event])
        outcome = Outcome(first, np.bincount(patient, event) > 0)
        return _records(patient, start, x[row], outcome, Outcome(stop, event, None, start))


def _records(patient: NDArray[Any], start: Floats, x: Floats, outcome: Outcome, rows: Outcome | None = None) -> Records:
    ids = np.arange(len(outcome.time))
    return Records(
        patients=ids,
        keys=ids.astype(np.uint64),
        offsets=np.searchsorted(patient, np.append(ids, len(ids))),
        visit_time=start,
        numeric=x,
        categorical=np.zeros((len(x), 0), np.int32),
        scan_index=np.full(len(x), -1),
        episodes=rows,
        **vars(outcome),
    )


DESIGNS = {
    "plain": Design(),
    "200 patients": Design(200),
    "competing": Design(competing=True),
    "entry": Design(entry=True),
    "landmarks": Design(landmarks=(0, 1, 2)),
    "recurrent": Design(600, recurrent=True),
    "fading effect": Design(fading=True),
    "sites differ in risk": Design(site_ratio=2),
    "confounded": Design(site_ratio=2, confounded=True),
}


def job_of(study: Study, sites: list[Records], asked: list[Question]) -> Job:
    workspaces = [Workspace(study, records) for records in sites]

    def ask(question: Question) -> Floats:
        asked.append(question)
        question.check(study)
        return np.sum([site.ask(question) for site in workspaces], axis=0)

    return Job(study, ask, len(sites), Checkpoint(), unwatched)


def analysed(study: Study, sites: list[Records], asked: list[Question]) -> HazardRatios:
    """Without a prediction model, so from zero."""
    job, x = job_of(study, sites, asked), np.vstack([records.numeric for records in sites])
    covariates = Covariates(mean=x.mean(0), gain=1 / x.std(0), splines={})
    used, edges = np.ones(len(study.prediction.landmarks), bool), finer_grid(job)
    asked.clear()
    everyone = AnalysisSet(selection=EVERYONE, complete=False, landmarks_used=used, covariates=covariates)
    return analyse(job, everyone, edges, dict.fromkeys(causes_of(study), 0 * covariates.mean))


@app.command()
def coverage(designs: Annotated[list[str] | None, typer.Argument()] = None, studies: int = 500, seed: int = 0) -> None:
    """Of 95% intervals, with how often the test of proportional hazards and the flag for sites speak."""
    rows = []
    for name in designs or DESIGNS:
        design, seen, study = DESIGNS[name], defaultdict[Any, list[Any]](list), DESIGNS[name].study()
        for number in range(studies):
            asked: list[Question] = []
            found = analysed(study, design.sites(seed + number), asked)
            for row in found.coefficients:
                error = row.beta - TRUTH[row.cause][int(row.term[1:])]
                seen[row.cause, row.baseline, row.term].append(abs(error) < Z * row.se)
            for test in found.tests:
                if test.test == "proportional hazards" and (test.variance == "robust") == found.robust:
                    seen[test.cause, test.baseline, test.input is None].append(test.p < 0.05)
            seen["flag"].append(bool(found.confounded))
            seen["trips"].append(len(asked))
        for cause in causes_of(study):
            for baseline in ("pooled", "site"):
                covered = [np.mean(seen[cause, baseline, f"x{at}"]) for at in range(4)]
                rejected = [np.mean(seen[cause, baseline, whole]) for whole in (False, True)]
                shares = (f"{share:.1%}" for share in (np.mean(covered), min(covered), max(covered), *rejected))
                rows.append(
                    [name, cause, baseline, *shares, f"{np.mean(seen['flag']):.1%}", f"{np.mean(seen['trips']):.1f}"]
                )
    print_table(
        f"{studies} studies of each design",
        ["design", "cause", "baseline", "covered", "least", "most", "PH, a term", "PH, all", "flag", "trips"],
        rows,
    )


SCORES = ("sites alike", "sorted by risk, loosely", "sorted by risk, closely", "score knows the site")


def score_sums(design: str, patients: int, seed: int) -> Floats:
    """The total of `WithinSiteSums` for a calibrated score at four sites, with a constant baseline hazard."""
    random = np.random.default_rng(seed)
    risk, noise, other = random.normal(size=(3, patients))
    closeness = dict(zip(SCORES, (0, 0.5, 0.9, 1), strict=True))[design]
    site = (closeness * risk + np.sqrt(1 - closeness**2) * other).argsort().argsort() * 4 // patients
    # The honest score sees half of the variance in true risk.
    score = (risk + noise) / 2
    if design == SCORES[-1]:
        risk = 0.8 * (site - 1.5) + 0.1 * noise
        score = 0.8 * (site - 1.5) + 0.1 * noise + 0.3 * other
    time, end = random.exponential(np.exp(-risk)), random.uniform(0.3, 1.5, patients)
    powers, observed, expected = score ** np.arange(3)[:, None], time < end, np.minimum(time, end) * np.exp(score)
    total = np.zeros(7)
    for own in np.arange(4)[:, None] == site:
        of_events, of_everyone = powers[:2] @ (observed * own), powers @ (expected * own)
        total += np.concatenate([of_events, of_everyone, score_test(of_events, of_everyone)])
    return total


@app.command()
def score(studies: int = 500) -> None:
    """How often the check through the risk score makes a remark, and how often it raises a flag."""
    rows = []
    for design in SCORES:
        for patients in (200, 1000, 5000):
            found = [loss_within_sites(score_sums(design, patients, seed)) for seed in range(studies)]
            shares = (np.mean([own is not None and own.most == most for own in found]) for most in (False, True))
            rows.append([design, f"{patients:,}", *(f"{share:.1%}" for share in shares)])
    print_table(f"{studies} studies of each design", ["design", "test patients", "remark", "flag"], rows)


@app.command()
def speed(patients: int = 100_000, columns: int = 50) -> None:
    """CPU time of all three sites and the coordinator, beside that of the prediction model."""
    design, asked = Design(patients), list[Question]()
    job, start = job_of(design.study(columns), design.sites(0, columns), asked), process_time()
    fit = fit_model(job)
    trained, trips = process_time(), len(asked)
    hazard_ratios(fit.estimator.job, fit.model)
    rows = [["prediction model", f"{trained - start:.1f}", str(trips)]]
    print_table(
        f"{patients:,} patients, {columns} columns",
        ["", "seconds", "trips"],
        [*rows, ["hazard ratios", f"{process_time() - trained:.1f}", str(len(asked) - trips)]],
    )


if __name__ == "__main__":
    app()
