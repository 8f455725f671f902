"""`surlon init` and `check` on public tables: are the roles right, and does anything later become an input?

python -m benchmarks.drafts DATA_FOLDER    # needs lifelines, scikit-survival and SurvSet
"""

import tomllib
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lifelines.datasets
import numpy as np
import pandas as pd
import sksurv.datasets
import typer
from scipy.io.arff import loadarff
from SurvSet.data import SurvLoader

import surlon
from benchmarks.drafts_labels import LIFELINES, REAL, SKSURV, SURVSET_LATER, Labels
from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read
from surlon.data.tables.findings import Findings
from surlon.study.local import LocalColumns

_MOST_COLUMNS = 100
"""Of the tables of genes, only the first columns are used."""
_ROLES = {"patient", "visit_time", "time", "stop", "event", "event_values", "origin", "wide"}
_NAMINGS = ("as published", "only the roles named", "no names")


def _tables(data: Path) -> Iterator[tuple[str, pd.DataFrame, Labels, bool]]:
    """With whether each was unseen: every third of the libraries' tables, in the order of their names."""
    for name, labels in REAL.items():
        yield name, pd.read_csv(data / f"{name}.csv"), labels, False
    survset, arffs = SurvLoader(), Path(sksurv.datasets.__file__).parent / "data"
    names = [f"lifelines/{name[5:]}" for name in dir(lifelines.datasets) if name.startswith("load_")]
    names += [f"sksurv/{path.stem}" for path in arffs.glob("*.arff")] + [f"SurvSet/{each}" for each in survset.df_ds.ds]
    for number, name in enumerate(sorted(names)):
        library, own = name.split("/")
        if library == "lifelines":
            frame, labels = getattr(lifelines.datasets, f"load_{own}")(), LIFELINES[own]
        elif library == "sksurv":
            frame, labels = pd.DataFrame(loadarff(arffs / f"{own}.arff")[0]), SKSURV[own]
            frame = frame.map(lambda cell: cell.decode() if isinstance(cell, bytes) else cell)
        else:
            frame = survset.load_pickle(own)
            outcome = ("time time2 event", "pid") if "time2" in frame else ("time event", None)
            labels = Labels(outcome[0], SURVSET_LATER.get(own, ""), outcome[1])
        yield name, frame.iloc[:, :_MOST_COLUMNS], labels, number % 3 == 2


def _titles(frame: pd.DataFrame, labels: Labels, naming: str) -> dict[str, str]:
    kept = {labels.patient, labels.visit_time, "pid", *(labels.choices or [[]])[0]} if naming != "no names" else set()
    meaningless = ("q" + "".join(letters) for letters in product("bcfgjkqxz", repeat=3))
    return {name: name if naming == "as published" or name in kept else next(meaningless) for name in frame.columns}


def _judge(path: Path, labels: Labels, original: dict[str, str]) -> tuple[str, list[str]]:
    """The verdict on the roles, and the forbidden inputs of an unedited draft that passes its check."""
    draft = surlon.draft_study(path, relative_to=path.parent)
    data = tomllib.loads(draft.text)["data"]
    role = {key: original.get(data.get(key, "")) for key in ("patient", "visit_time", "time", "stop", "event")}
    outcome = [role["visit_time"], role["stop"], role["event"]] if role["stop"] else [role["time"], role["event"]]
    is_right = outcome in labels.choices and labels.patient in (None, role["patient"])
    is_right &= bool(role["stop"]) or "wide" in data or role["visit_time"] == labels.visit_time
    asked = {question.split(":")[0] for question in draft.questions} & _ROLES
    # Without an id, every draft asks whether there is one.
    asked -= {"patient"} if labels.patient is None and role["patient"] is None else set()
    (study := path.with_suffix(".toml")).write_text(draft.text)
    try:
        passes = not surlon.check(study).problems
    except surlon.UserError:
        passes = False
    inputs = [data.get("wide", {}).get(name, [name])[0] for name in [*data["numeric"], *data.get("categorical", ())]]
    leaks = [original[name] for name in inputs if passes and original.get(name) in labels.forbidden]
    return "asks" if asked else "right" if is_right else "wrong", leaks


def _refused(frame: pd.DataFrame, labels: Labels) -> tuple[set[str], set[str]]:
    """The inputs of a study typed with the right roles and every other column, and those that a check refuses."""
    *times, event = labels.choices[0]
    data: dict[str, Any] = {"patient": labels.patient, "visit_time": labels.visit_time, "event": event}
    data |= dict(zip(("visit_time", "stop") if len(times) == 2 else ("time",), times, strict=True))
    data |= {"origin": "age_init"} if labels.visit_time == "age" else {}
    censored, *ends = sorted(frame[event].dropna().astype(str).unique())
    data |= {"censored_values": [censored], "event_values": ends or ["none"], "time_unit": "days"}
    others = frame.drop(columns=[name for name in frame if name in (labels.patient, "pid", *times, event)])
    numbers = others.select_dtypes(np.number).columns.tolist()
    levels = {name: others[name].dropna().astype(str).unique().tolist() for name in others if name not in numbers}
    levels = {name: each for name, each in levels.items() if 0 < len(each) <= 20}
    data = {key: value for key, value in data.items() if value} | {"numeric": numbers, "categorical": levels}
    study = surlon.load_study({"data": data, "prediction": {"landmarks": [0], "horizons": [1]}})
    titles = _titles(frame, labels, "only the roles named")
    local = LocalColumns(columns=titles)
    return {*numbers, *levels}, set(read(study, frame.rename(columns=titles), Findings(), local=local).leaks)


def main(data: Path, only: str = "", namings: int = len(_NAMINGS)) -> None:
    """`only` is a part of the tables' names, or `seen` or `unseen`."""
    counts: dict[tuple[str, str], Counter[str]] = {}
    typed: dict[str, Counter[str]] = {}
    misses = []
    with TemporaryDirectory() as folder:
        for name, frame, labels, unseen in _tables(data):
            if only != (part := "unseen" if unseen else "seen") and only not in name:
                continue
            frame = frame.rename(columns=lambda title: str(title).replace(" ", "_"))
            for naming in _NAMINGS[:namings]:
                titles = _titles(frame, labels, naming)
                frame.rename(columns=titles).to_csv(path := Path(folder) / "table.csv", index=False)
                verdict, leaks = _judge(path, labels, {new: old for old, new in titles.items()})
                counts.setdefault((naming, part), Counter()).update([verdict, *["leaks"] * bool(leaks)])
                misses += [[name, naming, "wrong roles", ""]] * (verdict == "wrong")
                misses += [[name, naming, "later inputs", " ".join(leaks)]] * bool(leaks)
            if labels.choices:
                inputs, refused = _refused(frame, labels)
                later, alarms = inputs & labels.forbidden, refused - labels.forbidden
                typed.setdefault(part, Counter()).update(
                    later=len(later), caught=len(later & refused), sound=len(inputs - later), alarms=len(alarms)
                )
                misses += [[name, "typed", "not refused", " ".join(sorted(later - refused))]] * bool(later - refused)
                misses += [[name, "typed", "false alarm", " ".join(sorted(alarms))]] * bool(alarms)
    print_table("Misses", ["Table", "Study", "Miss", "Columns"], misses)
    header = ["Columns", "Tables", "Right", "Asks", "Wrong", "Pass with a later input"]
    rows = [
        [*key, *(str(each[n]) for n in ("right", "asks", "wrong", "leaks"))] for key, each in sorted(counts.items())
    ]
    print_table("Drafts", header, rows)
    rows = [[part, *(str(each[n]) for n in ("later", "caught", "sound", "alarms"))] for part, each in typed.items()]
    print_table("Typed studies, inputs unnamed", ["Tables", "Later inputs", "Refused", "Sound inputs", "Refused"], rows)


if __name__ == "__main__":
    typer.run(main)
