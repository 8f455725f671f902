"""A made-up registry, and one job on it for each feature that `benchmarks.features` times."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyreadstat
import tomli_w
from PIL import Image

import surlon
import surlon_sim
from surlon_client import approve
from surlon_client.backup import back_up_site
from surlon_client.exclusion import exclude
from surlon_client.restore import restore_site
from surlon_sim.loopback import LoopbackFederation, edit_toml

MONTHS = (0, 6, 12)
LABS = [f"lab{number}" for number in range(8)]
LEVELS = {"sex": ["female", "male"], "stage": ["I", "II", "III", "IV"]}
_DATA = {"path": "visits.csv", "patient": "id", "site": "hospital", "time_unit": "months", "event": "ended"}
_DATA_OF_VISITS = _DATA | {"visit_time": "month", "time": "followed", "numeric": ["age", *LABS], "categorical": LEVELS}
_SIMULATE, _CHECK = "simulate study.toml --out run", "check study.toml"
_AT = "--landmark 12 --out"


def registry(patients: int) -> pd.DataFrame:
    """Up to three visits a patient at six hospitals, with skewed values, gaps, late referrals and two endings."""
    random = np.random.default_rng(patients)
    labs, age, stage = (
        random.normal(size=(patients, len(LABS))),
        random.normal(68, 9, patients),
        random.integers(0, 4, patients),
    )
    site = random.choice(6, patients, p=np.arange(2, 8) / 27)
    score = labs[:, :3] @ [0.5, -0.3, 0.2] + ((age - 68) / 15) ** 2 + 0.3 * stage + 0.1 * site
    times = random.exponential(np.column_stack([250 * np.exp(-score), *np.full((2, patients), [[200], [90]])])) + 1
    followed = times.min(axis=1).clip(max=120).round(1)
    outcome = np.array(["relapse", "transplant", "well"])[np.where(followed < 120, times.argmin(axis=1), 2)]
    people = pd.DataFrame(
        {
            "id": np.char.add("R-", random.permutation(patients).astype(str)),
            "hospital": np.char.add("H", site.astype(str)),
            "followed": followed,
            "outcome": outcome,
            "ended": (outcome == "relapse").astype(int),
            "referred": (random.uniform(0, 30, patients) * (random.random(patients) < 0.5)).round(1),
            "age": age.round(),
            "sex": random.choice(LEVELS["sex"], patients),
            "stage": np.array(LEVELS["stage"])[stage],
        }
    )
    visits = []
    for month in MONTHS:
        values = np.exp(3 + (labs + random.normal(0, 0.3, labs.shape)) / 2).round(2)
        values[random.random(labs.shape) < 0.1] = np.nan
        visits.append(people.assign(month=month, **dict(zip(LABS, values.T, strict=True)))[followed > month])
    return pd.concat(visits, ignore_index=True)


def write_study(table: pd.DataFrame | None, data: dict[str, Any] | None = None, **sections: Any) -> None:
    """In the current folder. A key of `data` that is None is left out."""
    if table is not None:
        table.to_csv("visits.csv", index=False)
    study = {
        "data": {key: value for key, value in (_DATA_OF_VISITS | (data or {})).items() if value is not None},
        "model": {"kind": "cox"},
        "prediction": {"landmarks": [0, 12], "horizons": [12, 36]},
    }
    study |= {name: study.get(name, {}) | section for name, section in sections.items()}
    Path("study.toml").write_text(tomli_w.dumps(study))


@dataclass(frozen=True)
class Job:
    """It works in the current folder."""

    name: str
    prepare: Callable[[pd.DataFrame], object]
    call: Callable[[], object] = lambda: surlon_sim.simulate("study.toml", "run")
    command: str | None = _SIMULATE
    """After `surlon`."""
    share: float = 1
    """Of the benchmark's number of patients."""


def _study(name: str, data: dict[str, Any] | None = None, share: float = 1, **sections: Any) -> Job:
    return Job(name, lambda table: write_study(table, data, **sections), share=share)


def _file(name: str, path: str, write: Callable[[pd.DataFrame, str], object]) -> Job:
    def prepare(table: pd.DataFrame) -> None:
        write(table, path)
        write_study(None, {"path": path})

    return Job(f"check: {name}", prepare, lambda: surlon.check("study.toml"), _CHECK)


def _late(table: pd.DataFrame) -> None:
    write_study(table[table["referred"] < table["followed"]], {"entry": "referred"})


def _episodes(table: pd.DataFrame) -> None:
    stop = table.groupby("id")["month"].shift(-1)
    rows = table.assign(stop=stop.fillna(table["followed"]), ended=table["ended"] * stop.isna())
    write_study(rows.drop(columns=["followed", "outcome"]), {"time": None, "stop": "stop"})


def _wide(table: pd.DataFrame) -> None:
    labs = table.pivot(index="id", columns="month", values=LABS)
    labs.columns = [f"{lab}_m{month}" for lab, month in labs.columns]
    people = table.drop_duplicates("id").drop(columns=["month", *LABS])
    wide = {"month": MONTHS} | {lab: [f"{lab}_m{month}" for month in MONTHS] for lab in LABS}
    write_study(people.join(labs, on="id"), {"wide": wide})


def _many_columns(table: pd.DataFrame) -> None:
    people = table[table["month"] == 0].reset_index(drop=True)
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(len(people), 1000)).round(2)).add_prefix("gene")
    write_study(people.join(genes), {"numeric": ["age", *genes]}, prediction={"landmarks": [0]})


def _pictures(table: pd.DataFrame) -> None:
    people, random = table[table["month"] == 0], np.random.default_rng(0)
    for patient in people["id"]:
        Image.fromarray(random.integers(0, 256, (96, 96, 3), np.uint8)).save(f"{patient}.png")
    write_study(people, {"image": "{id}.png"}, prediction={"landmarks": [0]})


def _estimator() -> None:
    people = pd.read_csv("visits.csv").query("month == 0")
    inputs = people[["age", *LABS, *LEVELS]]
    outcomes = people[["ended", "followed"]].astype({"ended": bool}).to_records(index=False)
    estimator = surlon_sim.FederatedSurvival(kind="cox", horizons=[36], time_unit="months")
    estimator.fit(inputs, outcomes, groups=people["hospital"]).score(inputs, outcomes)
    estimator.predict_survival_function(inputs)


def _trained(table: pd.DataFrame) -> None:
    """The model is of a small cohort, and has competing events."""
    write_study(table, _COMPETING)
    surlon_sim.simulate("study.toml", data=registry(1500)).model.save("model")


def _using(name: str, call: Callable[[surlon.Model], object], command: str) -> Job:
    return Job(name, _trained, lambda: call(surlon.load_model("model")), command)


def _site(table: pd.DataFrame) -> None:
    """A hospital that has approved a study, and so holds a copy of its data, and a backup of it."""
    write_study(table)
    folder = LoopbackFederation(Path.cwd(), {"north": Path("visits.csv").resolve()}).sites["north"]
    edit_toml(folder.settings_file, policy={"require_secure_aggregation": False})
    approve(folder.path, surlon.load_study("study.toml"), lambda _: True, trust_coordinator=True)
    Path("site").symlink_to(folder.path)


def _backed_up(table: pd.DataFrame) -> None:
    _site(table)
    back_up_site(Path("site"), Path("backup"))
    shutil.rmtree(Path("site").resolve())


_COMPETING = {
    "event": "outcome",
    "event_values": ["relapse"],
    "competing_values": ["transplant"],
    "censored_values": ["well"],
}
OUTCOMES = (
    _study("cox, with hazard ratios and Table 1"),
    _study("competing events", _COMPETING),
    Job("delayed entry", _late),
    Job("start and stop rows", _episodes),
    _study("site baselines", model={"baseline": "site"}),
    _study("leave_site_out", evaluation={"leave_site_out": True}),
)
MODELS = (
    _study("splines", model={"splines": ["age", "lab0"]}),
    _study("subgroups and thresholds", evaluation={"subgroups": list(LEVELS), "thresholds": [0.1, 0.2]}),
    _study("summaries", model={"summaries": True}),
    _study("private, with shared noise", privacy={"epsilon": 3, "expected_patients": 5000, "colluding_sites": 1}),
    _study("an ensemble of networks", share=0.1, model={"kind": "surlonformer"}),
    Job("1,000 columns", _many_columns, share=0.25),
    Job("pictures", _pictures, share=0.1),
    Job("FederatedSurvival", write_study, _estimator, None),
)
FILES = (
    Job("init", write_study, lambda: surlon.draft_study("visits.csv"), "init visits.csv --out draft.toml"),
    _file("CSV", "visits.csv", lambda table, path: table.to_csv(path, index=False)),
    _file("decimal commas", "visits.csv", lambda table, path: table.to_csv(path, index=False, sep=";", decimal=",")),
    _file("gzip", "visits.csv.gz", lambda table, path: table.to_csv(path, index=False)),
    _file("Stata", "visits.dta", pyreadstat.write_dta),
    _file("SPSS", "visits.sav", pyreadstat.write_sav),
    Job("check: a wide table", _wide, lambda: surlon.check("study.toml"), _CHECK),
    _using(
        "predict", lambda model: model.predict("visits.csv", landmark=12), f"predict model visits.csv {_AT} run.csv"
    ),
    _using(
        "evaluate",
        lambda model: surlon.evaluate(model, "visits.csv").save("run"),
        "evaluate model visits.csv --out run",
    ),
    _using(
        "explain",
        lambda model: surlon.explain(model, "visits.csv", "R-7", "run", landmark=12),
        f"explain model visits.csv --patient R-7 {_AT} run",
    ),
    Job("site backup", _site, lambda: back_up_site(Path("site"), Path("backup")), "site backup site backup"),
    Job("site restore", _backed_up, lambda: restore_site(Path("backup"), Path("new")), "site restore backup new"),
    Job("site exclude", _site, lambda: exclude(Path("site"), ["R-7"], lambda _: True), "site exclude site R-7 --yes"),
)
PARTS = {"outcomes": OUTCOMES, "models": MODELS, "files": FILES}
JOBS = (*OUTCOMES, *MODELS, *FILES)
