"""Table 1 against pandas and lifelines, and what it hides."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter

import surlon
from surlon.estimation.small_counts import hidden_cells
from surlon_sim import simulate
from training import clinic, small


def cohort(patients=900, **kind):
    frame = clinic.cohort(patients, **kind)
    number = frame["id"]
    frame = frame.assign(a=1985 + 4 * frame["a"], b=np.exp(2 * frame["b"]), arm=np.array([*"xyz"])[number % 3])
    frame = frame.assign(treated=1 * (number % 5 == 0), part=np.where(number % 4, "train", "test"))
    frame.loc[::7, "b"], frame.loc[::11, "arm"] = np.nan, None
    return frame


def study(**settings):
    data = {"numeric": ["a", "b", "treated"], "categorical": {"arm": [*"xyz"]}, "split": "part"}
    return clinic.study(data=data, **settings)


def cells(table):
    return table.fillna({"level": ""}).set_index(["set", "characteristic", "level"]).sort_index()


def assert_describes(table, frame, digits):
    assert table.loc["Patients", "n"].item() == len(frame)
    for name in "ab":
        row, values = table.loc[name, ""], frame[name].dropna()
        rounding = values.std() * 10.0**-digits
        np.testing.assert_allclose([row["mean"], row["sd"]], [values.mean(), values.std()], atol=rounding)
        quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf")
        assert np.abs(row[["q1", "median", "q3"]] - quartiles).max() <= row["within"] + 2 * rounding
        assert row["within"] < 0.6 * values.std()
    counts = frame["arm"].fillna("(missing)").value_counts()
    assert table.loc["arm", "n"].to_dict() == counts.to_dict()
    assert table.loc[("arm", "x"), "percent"] == pytest.approx(100 * counts["x"] / len(frame))
    assert table.loc[("b", "(missing)"), "n"] == frame["b"].isna().sum()
    assert table.loc[("treated", "1"), "n"] == frame["treated"].sum()
    ends = frame["status"].replace("death", "competing event").value_counts()
    assert table.loc["End of follow-up", "n"].to_dict() == ends.to_dict()
    reverse = KaplanMeierFitter().fit((frame["time"] - frame["entry"]).round(9), frame["status"] == "censored")
    assert table.loc[("Follow-up", ""), "median"] == pytest.approx(reverse.median_survival_time_, abs=0.3)


@pytest.mark.parametrize("late", [False, True], ids=["from the landmark", "delayed entry"])
def test_each_set_is_described_as_pandas_would(late):
    frame = cohort(late=late)
    run = simulate(study(late=late), data=frame)
    for name, own in [("all", frame), *frame.groupby("part")]:
        assert_describes(cells(run.table1).loc[name], own, digits=1.5)
    other = cohort(300, seed=1, late=late)
    assert_describes(cells(surlon.evaluate(run.model, other).table1).loc["all"], other, digits=8)


def test_it_is_of_the_first_landmark_and_of_everyone_under_folds(tmp_path):
    frame, settings = small.table(300), small.study(model={"kind": "cox"}, evaluation={"folds": 2})
    run = simulate(settings.with_settings(privacy={"min_cell": 1}, simulation={"sites": 2}), data=frame)
    known = frame[(frame["month"] <= 4) & (frame["end"] > 4)].groupby("id").last()
    table = cells(run.table1)
    assert set(run.table1["set"]) == {"all"} and table.loc[("all", "Patients", ""), "n"] == len(known)
    assert table.loc[("all", "b", ""), "mean"] == pytest.approx(known["b"].mean())
    reverse = KaplanMeierFitter().fit(known["end"] - 4, 1 - known["died"])
    assert table.loc[("all", "Follow-up", ""), "median"] == reverse.median_survival_time_


def test_small_counts_are_withheld_with_what_would_give_them_back():
    frame = cohort()
    test = frame.index[frame["part"] == "test"]
    frame["arm"], frame["treated"] = np.array([*"xyz"])[frame["id"] % 3], 1 + frame["id"] % 3
    frame.loc[test, "arm"] = frame.loc[test, "arm"].replace("z", "x")
    frame.loc[test, "treated"] = frame.loc[test, "treated"].clip(upper=2)
    frame.loc[test[:3], ["arm", "treated"]] = "z", 3
    table = simulate(study(), data=frame).table1
    withheld = table[table["note"] == "withheld"]
    assert withheld.drop(columns=["characteristic", "level", "set", "note"]).isna().all(axis=None)
    assert set(
        withheld.fillna({"level": ""})[["characteristic", "level", "set"]].itertuples(index=False, name=None)
    ) == {
        (name, level, part)
        for name, level in [("arm", "y"), ("arm", "z"), ("treated", "")]
        for part in ("train", "test")
    }


def test_a_subgroups_counts_in_the_metrics_give_back_no_small_one():
    frame = cohort().assign(arm=lambda frame: np.array([*"xyz"])[frame["id"] % 3])
    frame.loc[frame.query("part == 'train' and arm == 'z'").index[4:], "arm"] = "x"
    run = simulate(study(competing=True, evaluation={"subgroups": ["arm"]}), data=frame)
    assert run.metrics.query("scope == 'arm=z'")["patients"].max() == (frame["arm"] == "z").sum() - 4
    assert run.table1.query("characteristic == 'arm'")["n"].isna().all()


def test_no_small_count_follows_from_the_shown_ones():
    """A cell is known if it lies in the span of the shown cells and each set's total."""
    random = np.random.default_rng(0)
    for _ in range(300):
        parts = random.choice([0, 1, 4, 9, 10, 60], (2, levels := random.integers(2, 6)))
        overall = hidden_cells(parts.sum(0, keepdims=True), 10)
        by_set, cell = hidden_cells(parts, 10, overall), np.eye(2 * levels).reshape(2, levels, -1)
        shown = np.vstack([cell.sum(1), cell.sum(0)[~overall], *cell[:, ~by_set]])
        for mix in (*cell.reshape(2 * levels, -1), *cell.sum(0), *cell[:, by_set].sum(1), cell[:, overall].sum((0, 1))):
            if 0 < mix @ parts.ravel() < 10 <= parts.sum(1).min():
                assert np.linalg.matrix_rank(np.vstack([shown, mix])) > np.linalg.matrix_rank(shown), parts


def test_a_private_table_is_marked_and_near_the_truth():
    frame = cohort(3000)
    run = simulate(study(privacy={"epsilon": 8, "expected_patients": 3000}), data=frame)
    table = cells(run.table1)
    assert (table["note"] == "noisy").all()
    assert table.loc[("all", "Patients", ""), "n"] == pytest.approx(3000, abs=150)
    deaths = (frame["status"] == "death").sum()
    assert table.loc[("all", "End of follow-up", "competing event"), "n"] == pytest.approx(deaths, abs=150)
    assert table.loc[("train", "a", ""), "mean"] == pytest.approx(1985, abs=2)
    assert table.loc[("train", "arm", "y"), "percent"] == pytest.approx(33, abs=12)


def test_users_names_stay_text(tmp_path):
    frame = cohort(300).replace({"arm": {"x": "=1+1<b>"}})
    simulate(
        study().with_settings(data={"categorical": {"arm": ["=1+1<b>", "y", "z"]}}), data=frame, out=tmp_path / "r"
    )
    assert "'=1+1<b>" in set(pd.read_csv(tmp_path / "r" / "table1.csv")["level"])
    assert "arm: =1+1&lt;b&gt;" in (tmp_path / "r" / "report.html").read_text(encoding="utf-8")
