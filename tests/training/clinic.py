"""Made-up cohorts with a competing event, delayed entry or sites that differ, whose true hazards are known."""

import numpy as np
import pandas as pd

import surlon

LEVELS = {"north": 0.5, "south": 1, "east": 2.5}


def cohort(patients=600, seed=0, *, competing=0.08, late=False, sites=False):
    """The event's hazard is 0.05·exp(a − b/2), and that of death is `competing`·exp(a/2 + b). Times are in years."""
    random = np.random.default_rng(seed)
    site = random.choice(list(LEVELS), patients)
    level = np.array([LEVELS[name] for name in site]) ** sites
    a, b = random.normal(size=(2, patients)) + [[0], [1.5]] * np.log(level)
    ends = random.exponential(size=(3, patients)) / [
        0.05 * level * np.exp(a - b / 2),
        competing * np.exp(a / 2 + b) + 1e-12,
        np.full(patients, 0.04),
    ]
    status = np.where(ends.min(0) > 15, "censored", np.array(["event", "death", "censored"])[ends.argmin(0)])
    frame = pd.DataFrame({"id": range(patients), "site": site, "a": a, "b": b, "status": status})
    frame["time"] = np.ceil(20 * ends.min(0).clip(max=15)) / 20
    frame["entry"] = (random.uniform(-2, 8, patients).clip(0) * late).round(2)
    return frame[frame["entry"] < frame["time"]].reset_index(drop=True)


def true_risks(frame, horizon, competing=0.08):
    event, death = 0.05 * np.exp(frame["a"] - frame["b"] / 2), competing * np.exp(frame["a"] / 2 + frame["b"])
    either = -np.expm1(-(event + death) * horizon)
    return (either * event / (event + death)).to_numpy(), (either * death / (event + death)).to_numpy()


def study(*, competing=True, late=False, **settings):
    data = {"patient": "id", "site": "site", "time": "time", "event": "status", "time_unit": "years"}
    data |= {"numeric": ["a", "b"], "event_values": ["event"], "censored_values": ["censored"]}
    data |= ({"competing_values": ["death"]} if competing else {}) | ({"entry": "entry"} if late else {})
    base = {"data": data, "model": {"kind": "cox"}, "prediction": {"landmarks": [0], "horizons": [3, 10]}}
    return surlon.load_study(base).with_settings(**settings)


PLAIN = {"privacy": {"min_cell": 1}, "training": {"penalizer": 0}, "evaluation": {"test_fraction": 0}}
"""What a statistics package fits: everyone, no penalty and no merged cells."""
