"""R's survival data sets, each with a study and the same model as a formula."""

import os
from pathlib import Path

import pandas as pd
import pytest

import surlon

_ROTTERDAM = {"time": "rfstime", "event": "status", "numeric": ["age", "meno", "grade", "nodes", "pgr", "er", "hormon"]}
DATA = {
    "mgus2": {"time": "etime", "event": "event", "time_unit": "months", "numeric": ["age", "hgb", "creat", "mspike"]}
    | {"event_values": ["pcm"], "censored_values": ["censor"], "competing_values": ["death"]}
    | {"categorical": {"sex": ["F", "M"]}},
    "myeloma": {"time": "futime", "entry": "entry", "event": "death", "numeric": ["year"]},
    "cgd": {"visit_time": "tstart", "stop": "tstop", "event": "status", "site": "center", "numeric": ["age"]}
    | {"categorical": {"treat": ["placebo", "rIFN-g"], "inherit": ["X-linked", "autosomal"]}},
    "rotterdam": _ROTTERDAM | {"patient": "pid", "categorical": {"size": ["<=20", "20-50", ">50"]}},
}
_MGUS = "age + hgb + creat + mspike + sex"
_CGD = "Surv(tstart, tstop, status) ~ age + treat + inherit"
FORMULAS = {
    ("mgus2", "event", "pooled"): f'Surv(etime, event == "pcm") ~ {_MGUS}',
    ("mgus2", "competing", "pooled"): f'Surv(etime, event == "death") ~ {_MGUS}',
    ("myeloma", "event", "pooled"): "Surv(entry, futime, death) ~ year",
    ("cgd", "event", "pooled"): _CGD,
    ("cgd", "event", "site"): f"{_CGD} + strata(center)",
    ("rotterdam", "event", "pooled"): f"Surv(rfstime, status) ~ {' + '.join(_ROTTERDAM['numeric'])} + size",
}


def table(name):
    if not (path := Path(os.environ.get("SURLON_REAL_DATA", "absent"), "r_survival", f"{name}.csv")).exists():
        pytest.skip("needs SURLON_REAL_DATA")
    return pd.read_csv(path)


def study(name, min_cell):
    data = {"patient": "id", "time_unit": "days"} | DATA[name]
    prediction = {"landmarks": [0], "horizons": [{"mgus2": 60, "cgd": 180}.get(name, 1826)]}
    given = {"data": data, "model": {"kind": "cox"}, "prediction": prediction, "privacy": {"min_cell": min_cell}}
    return surlon.load_study(given)
