"""How often the check of units stops a site that is right, and how often one that is wrong.

python -m benchmarks.units exact|private|warnings development|report FOLDER

FOLDER holds the public tables that `_tables` names. The rules were chosen on the `development` tables.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sksurv.datasets import load_flchain, load_whas500

from benchmarks.real_tables import tcga_study
from benchmarks.tables import Purpose
from surlon import read_records
from surlon.core.terminal import print_table, unwatched
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import trainings
from surlon.data.study_file import load_study
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.fit import fit_model
from surlon.estimation.job import Job
from surlon.features.question import Question
from surlon.features.site_profile import SiteProfile
from surlon.features.workspace import Workspace
from surlon.questions.gradients import Gradient
from surlon.questions.range_counts import RangeCounts
from surlon.study.schema import Study
from surlon.workflows.units.doubt import Doubt
from surlon.workflows.units.magnitudes import magnitude_doubts
from surlon.workflows.units.noisy_pool import noisy_pool_doubts
from surlon.workflows.units.profiles import profile_doubts
from surlon.workflows.units.values import missing_codes
from surlon_sim.partitions import skewed_sites

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Fault = Callable[[Records], Records]
_SITES, _SEEDS = range(3, 7), range(3)
_MONTHS, _POUNDS, _INCHES, _CREATININE, _BILIRUBIN = 12, 2.2046, 1 / 2.54, 88.4, 17.1
_FACTORS = {"under 2": 2, "2 to 5": 5, "5 to 20": 20, "20 or more": np.inf}


@dataclass(frozen=True)
class Table:
    """`frame` has the columns time, event and age, and `site` if its sites are real. All others are inputs."""

    name: str
    frame: pd.DataFrame
    conversions: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """For an input, the factors to other units in which hospitals do record it."""

    def read(self) -> tuple[Study, Records]:
        numeric = list(self.frame.columns.difference(["time", "event", "site"], sort=False))
        data = {"time": "time", "event": "event", "time_unit": "days", "numeric": numeric, "trusted": numeric}
        data |= {"site": "site"} if "site" in self.frame else {}
        study = load_study(
            {"data": data, "model": {"kind": "cox"}, "prediction": {"landmarks": [0], "horizons": [180]}}
        )
        return study, read_records(study, self.frame)


def _named(frame: pd.DataFrame, inputs: str, **roles: object) -> pd.DataFrame:
    return frame[inputs.split()].assign(**roles)


def _development(folder: Path) -> Iterator[Table]:
    study, tcga = tcga_study(folder)
    inputs = tcga[list(study.data.numeric)].rename(columns={"age_at_index": "age"})
    yield Table(
        "Fed-TCGA-BRCA", inputs.assign(time=tcga["T"], event=tcga["E"], site=tcga["region"]), {"age": (365.25,)}
    )
    lung = pd.read_csv(folder / "lung" / "lung.csv").dropna(subset="inst")
    inputs = "age sex ph.ecog ph.karno pat.karno meal.cal wt.loss time"
    frame = _named(lung, inputs, event=lung["status"] == 2, site=lung["inst"])
    yield Table("lung", frame, {"age": (_MONTHS,), "meal.cal": (4.184,), "wt.loss": (1 / _POUNDS,), "ph.karno": (0.1,)})
    icu = pd.read_csv(folder / "physionet2012" / "visits.csv").groupby("id").first()
    icu = icu.drop(columns=["hour", "split"]).rename(columns={"Age": "age", "days": "time", "ICUType": "site"})
    labs = {"Creatinine": (_CREATININE,), "Bilirubin": (_BILIRUBIN,), "Glucose": (1 / 18,), "BUN": (0.357,)}
    labs |= {"Albumin": (10,), "HCT": (0.01,), "PaO2": (0.1333,), "FiO2": (100,), "Lactate": (9.01,), "WBC": (1000,)}
    yield Table("PhysioNet 2012", icu, labs | {"Weight": (_POUNDS, 1000), "Height": (_INCHES, 0.01)})
    pbc = pd.read_csv(folder / "pbc" / "pbc2.csv").groupby("id").first()
    inputs = "age serBilir serChol albumin alkaline SGOT platelets prothrombin histologic"
    frame = _named(pbc, inputs, time=pbc["years"] * 365.25, event=pbc["status2"])
    yield Table("pbc", frame, {"serBilir": (_BILIRUBIN,), "serChol": (0.02586,), "albumin": (10,), "SGOT": (1 / 60,)})


def _report(folder: Path) -> Iterator[Table]:
    bladder = pd.read_csv(folder / "eortc_bladder" / "bladder0.csv")
    roles = {"Center": "site", "Surtime": "time", "Status": "event"}
    yield Table("EORTC bladder", bladder.rename(columns=roles))
    read = {name: pd.read_csv(folder / "r_survival" / f"{name}.csv") for name in ("cgd", "rotterdam", "gbsg", "mgus2")}
    cgd = read["cgd"].groupby("id").first()
    frame = _named(
        cgd, "age height weight steroids propylac", time=cgd["tstop"], event=cgd["status"], site=cgd["center"]
    )
    yield Table("cgd", frame, {"age": (_MONTHS,), "height": (_INCHES, 0.01), "weight": (_POUNDS, 1000)})
    breast = pd.concat([read[name].assign(site=name) for name in ("rotterdam", "gbsg")], ignore_index=True)
    frame = _named(breast, "age meno grade nodes pgr er hormon site", time=breast["rfstime"], event=breast["status"])
    yield Table("Rotterdam and GBSG", frame, {"age": (_MONTHS, 365.25)})
    mgus = read["mgus2"]
    frame = _named(mgus, "age hgb creat mspike", time=mgus["etime"] * 30.4, event=mgus["event"] == "death")
    yield Table("mgus2", frame, {"age": (_MONTHS,), "hgb": (10, 0.6206), "creat": (_CREATININE,), "mspike": (10,)})
    inputs, outcome = load_flchain()
    frame = _named(inputs, "age creatinine kappa lambda", time=outcome["futime"], event=outcome["death"])
    yield Table("flchain", frame, {"creatinine": (_CREATININE,), "kappa": (10,), "lambda": (10,)})
    inputs, outcome = load_whas500()
    frame = _named(inputs, "age bmi hr sysbp diasbp los chf gender", time=outcome["lenfol"], event=outcome["fstat"])
    yield Table("whas500", frame.astype(float), {"sysbp": (0.1333,), "diasbp": (0.1333,), "los": (24,)})


def _tables(purpose: Purpose, folder: Path) -> Iterator[tuple[Table, Study, Records]]:
    for table in (_development if purpose == Purpose.DEVELOPMENT else _report)(folder):
        yield table, *table.read()


def _narrowed(purpose: Purpose, folder: Path) -> Iterator[tuple[Table, Study, Records]]:
    """Each table without its sites, and with at most eight inputs, as a private study of this size would have."""
    for table, study, _ in _tables(purpose, folder):
        inputs = list(dict.fromkeys([*table.conversions, *study.data.numeric]))[:8]
        conversions = {name: factors for name, factors in table.conversions.items() if name in inputs}
        narrow = Table(table.name, table.frame[[*inputs, "time", "event"]], conversions)
        yield narrow, *narrow.read()


def _partitions(study: Study, records: Records) -> Iterator[tuple[str, list[Records]]]:
    """The real sites, and 3 to 6 made-up ones of unequal size, which are sorted by a trait with little overlap."""
    if records.site is not None:
        yield "real sites", list(records.by_site().values())
    time, event = records.outcome
    traits = {"by risk": np.where(event, -time, -np.inf), "by follow-up": time}
    if "age" in study.data.numeric:
        traits["by age"] = records.numeric[:, study.data.numeric.index("age")]
    for sites, seed in product(_SITES, _SEEDS):
        random = np.random.default_rng([sites, seed])
        luck, shares = random.random(len(records)), random.permutation(1 / np.arange(1, sites + 1))
        for name, trait in ({"at random": luck} | traits).items():
            yield name, list(records.by_site(skewed_sites(trait, shares.tolist(), luck)).values())


def _changed(records: Records, at: int, change: Callable[[np.ndarray], np.ndarray]) -> Records:
    numeric = records.numeric.copy()
    numeric[:, at] = change(numeric[:, at])
    return replace(records, numeric=numeric)


def _faults(table: Table, study: Study, records: Records) -> Iterator[tuple[str, str, Fault]]:
    """Each fault's kind, its column, and the fault. Every conversion is made in both directions."""
    for name, factors in table.conversions.items():
        changed = partial(_changed, at=study.data.numeric.index(name))
        for factor in (*factors, *(1 / np.array(factors))):
            size = next(label for label, below in _FACTORS.items() if max(factor, 1 / factor) < below)
            yield f"Unit, factor {size}", name, partial(changed, change=partial(np.multiply, factor))
        for code in (999, -9):
            yield f"{code} in a tenth", name, partial(changed, change=partial(_with_code, code))
    for factor in (12, 1 / 12, 30.4, 1 / 30.4, 365.25, 1 / 365.25):
        yield "Follow-up's unit", "time", partial(_with_times_multiplied, factor)
    yield "Event swapped", "event", lambda own: replace(own, event=~own.outcome.event)
    binary = [at for at, column in enumerate(records.numeric.T) if set(column[~np.isnan(column)]) == {0, 1}]
    for at in binary[:2]:
        yield "1 and 2 for 0 and 1", study.data.numeric[at], partial(_changed, at=at, change=partial(np.add, 1))
        yield "0 and 1 swapped", study.data.numeric[at], partial(_changed, at=at, change=partial(np.subtract, 1))


def _with_times_multiplied(factor: float, records: Records) -> Records:
    return replace(records, time=records.outcome.time * factor)


def _with_code(code: float, column: np.ndarray) -> np.ndarray:
    return np.where(np.arange(len(column)) % 10, column, code)


def _doubts(study: Study, sites: list[Records], profiles: list[SiteProfile]) -> list[list[Doubt]]:
    pooled = np.sum([each.terms() for each in profiles], axis=0)
    return [
        [*missing_codes(study, own), *profile_doubts(study, each, pooled)]
        for own, each in zip(sites, profiles, strict=True)
    ]


def _stops(doubts: list[Doubt], column: str | None = None) -> bool:
    return any(doubt.plain and column in (None, doubt.column) for doubt in doubts)


def _rows(counts: dict[str, Counter[str]], *keys: str) -> list[tuple[str, ...]]:
    return [
        (name, str(own["all"]), *(f"{own[key]} ({own[key] / own['all']:.0%})" for key in keys))
        for name, own in sorted(counts.items())
    ]


@app.command()
def exact(purpose: Purpose, folder: Path, show: bool = False) -> None:
    """Faults are put at one site of the real sites, if they are 3 to 6, and of the partitions at random and by age."""
    right, wrong = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for table, study, records in _tables(purpose, folder):
        for number, (kind, sites) in enumerate(_partitions(study, records)):
            profiles = [SiteProfile.of(study, own) for own in sites]
            found = _doubts(study, sites, profiles)
            for doubts in found:
                label = f"{kind}: {table.name}" if kind == "real sites" else kind
                right[label].update(all=1, stops=_stops(doubts), warns=bool(doubts) and not _stops(doubts))
                for doubt in doubts if show else ():
                    print("STOP" if doubt.plain else "warn", table.name, kind, doubt.finding)
            if kind in ("by risk", "by follow-up") or len(sites) not in _SITES:
                continue
            at = number // 4 % len(sites)
            for label, column, fault in _faults(table, study, records):
                faulty = fault(sites[at])
                own = [*profiles[:at], SiteProfile.of(study, faulty), *profiles[at + 1 :]]
                pooled = np.sum([each.terms() for each in own], axis=0)
                by_site = [profile_doubts(study, each, pooled) for each in own]
                here = [each for each in (*by_site.pop(at), *missing_codes(study, faulty)) if each.column == column]
                blamed = any(_stops(each, column) for each in by_site)
                wrong[label].update(all=1, stops=_stops(here), warns=bool(here) and not _stops(here), blamed=blamed)
    print_table("Unchanged data", ("Partition", "Sites", "Stop", "Only warn"), _rows(right, "stops", "warns"))
    header = "Fault", "Trials", "It stops", "It only warns", "Another site stops"
    print_table("One site is wrong", header, _rows(wrong, "stops", "warns", "blamed"))


@app.command()
def private(purpose: Purpose, folder: Path) -> None:
    """3 to 6 random sites of equal size, with up to eight inputs, no public range, and each site's full noise."""
    counts, random = defaultdict[str, Counter[str]](Counter), np.random.default_rng(0)
    for table, study, records in _narrowed(purpose, folder):
        units = [
            each
            for each in _faults(table, study, records)
            if each[0] in ("Unit, factor 5 to 20", "Unit, factor 20 or more")
        ]
        for epsilon, patients, count in product((3, 8), (100, 300, 1000), _SITES):
            if patients * count > len(records):
                continue
            plan = study.with_settings(privacy={"epsilon": epsilon, "expected_patients": patients * count})
            for label, column, fault in [("None", None, lambda own: own)] * 10 + units:
                chosen = random.permutation(len(records))[: patients * count].reshape(count, -1)
                sites = [records.take(np.sort(own)) for own in chosen]
                first = RangeCounts.first(plan, trainings(plan)[0])
                answers = [Workspace(plan, own).ask(first) for own in (fault(sites[0]), *sites[1:])]
                noise, total = first.release(plan).noise, np.sum(answers, axis=0)
                stops = [_stops(list(magnitude_doubts(plan, own, total, noise, count)), column) for own in answers]
                counts[f"{label}; ε = {epsilon}; {patients:4} a site"].update(
                    all=1, stops=stops[0], blamed=any(stops[1:])
                )
    print_table(
        "Private studies",
        ("Fault at the first site", "Trials", "It stops", "Another site stops"),
        _rows(counts, "stops", "blamed"),
    )


@app.command()
def warnings(purpose: Purpose, folder: Path) -> None:
    """What a private study at ε = 8 tells the operators of four random sites, from a whole run's pooled figures."""
    counts, random = defaultdict[str, Counter[str]](Counter), np.random.default_rng(0)
    for table, study, records in _narrowed(purpose, folder):
        records = records.take(np.sort(random.permutation(len(records))[:1200]))
        plan = study.with_settings(privacy={"epsilon": 8, "expected_patients": len(records)})
        faults = [each for each in _faults(table, study, records) if "Unit" in each[0] or "Follow-up" in each[0]]
        for label, _, fault in [("None", None, lambda own: own)] * 4 + faults:
            first, *others = records.by_site(random.integers(4, size=len(records))).values()
            sites = [Workspace(plan, own) for own in (fault(first), *others)]
            question = _first_gradient(sites)
            warned = [bool(noisy_pool_doubts(site, question)) for site in sites]
            counts[label].update(all=1, warns=warned[0], blamed=any(warned[1:]))
    header = "Fault at the first site", "Trials", "It warns", "Another site warns"
    print_table("Private studies", header, _rows(counts, "warns", "blamed"))


class _Training(Exception):
    """Carries the first question of training."""


def _first_gradient(sites: list[Workspace]) -> Gradient:
    def ask(question: Question) -> np.ndarray:
        if isinstance(question, Gradient):
            raise _Training(question)
        return np.sum([site.ask(question) for site in sites], axis=0)

    study = sites[0].study
    try:
        fit_model(Job(study, ask, len(sites), Checkpoint(), unwatched, trainings(study)[0]))
    except _Training as began:
        return began.args[0]
    raise AssertionError("the run asked for no gradient")


if __name__ == "__main__":
    app()
