"""An ordinary run as its coordinator sees it, and how to score a guess at the rows."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import surlon
from surlon.data.cohort.roles import Selection
from surlon.questions.follow_up import FollowUpCounts
from surlon_server.federation import Federation
from surlon_sim import simulate

COLUMNS = ["a", "b", "c", "d"]
CLOSE = 0.1
"""In standard deviations, in every column."""


def cohort(patients, seed=0):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(patients, len(COLUMNS)))
    time = 10 + np.ceil(random.exponential(300 * np.exp(-rows @ [0.7, -0.5, 0.3, 0])))
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table.assign(
        id=random.choice(10**5, patients, replace=False), time=time, event=random.random(patients) < 0.8
    )


def study_of(min_cell=10, **tables):
    data = {"patient": "id", "time": "time", "event": "event", "time_unit": "days", "numeric": COLUMNS}
    prediction = {"landmarks": [0], "horizons": [365], "time_step": 1}
    given = {"data": data, "model": {"kind": "cox"}, "prediction": prediction, "privacy": {"min_cell": min_cell}}
    return surlon.load_study(given).with_settings(**tables)


def overheard(study, table, heard=None):
    """Every question of a run, with the total that came back. A list `heard` keeps those of a run that fails."""
    heard, ask = [] if heard is None else heard, Federation.ask

    def listening(federation, question):
        heard.append((question, ask(federation, question)))
        return heard[-1][1].copy()

    with patch.object(Federation, "ask", listening):
        simulate(study, data=table)
    return heard


def of_kind(heard, kind):
    return [(question, total) for question, total in heard if isinstance(question, kind)]


def outcomes_of(heard, selection):
    """The time and the event of each selected patient, as far as the counts give them."""
    question, total = next(pair for pair in of_kind(heard, FollowUpCounts) if selection in pair[0].selections)
    events, exits = np.rint(total[question.selections.index(selection), 0, :, :2]).astype(int).T
    time = np.repeat(np.tile(question.edges, 2), np.append(events, exits - events))
    return time, np.arange(len(time)) < events.sum()


def rows_of(study, table, selection=None):
    records = surlon.read_records(study, table)
    return records.numeric[(selection or Selection(role="train")).mask(records, study)]


def recovered(guesses, rows):
    """How many rows have a close guess of their own."""
    near = (np.abs(guesses[:, None] - rows) <= CLOSE * rows.std(0)).all(2)
    return int(near[linear_sum_assignment(near, maximize=True)].sum())


def by_chance(rows, guesses):
    """The most that as many guesses recover in 200 draws from the rows' mean and covariance."""
    draws = np.random.default_rng(0).multivariate_normal(rows.mean(0), np.cov(rows.T), (200, guesses))
    return max(recovered(draw, rows) for draw in draws)
