"""Table 1's sums, less any other sum, may not be a few patients' rows. Nor may a mix of a spline's terms."""

import numpy as np
import pandas as pd
import pytest

import surlon
from disclosure.test_table_totals import EVERYONE, largest_leverage
from disclosure.totals import COLUMNS, cohort, of_kind, overheard, study_of
from surlon.estimation.characteristics import describe
from surlon.estimation.scaling import fit_scaling
from surlon.features.moments import InputSums
from surlon.features.workspace import Workspace
from surlon.questions.characteristics import CharacteristicSums, described_sets
from surlon.questions.differences import fingerprint_of

WEAKENED = pytest.mark.parametrize("min_cell", [1, 10], ids=["weakened", "default"])


def totals(heard, study):
    """(sets, columns) Table 1's sums in the columns' own units."""
    ((question, answer),) = of_kind(heard, CharacteristicSums)
    moments = np.stack([own["moments"] for own in question.split(study, answer)])
    return moments[..., 0] * question.centre + moments[..., 1] * question.spread


def gives(found, row):
    return bool(np.isclose(found, row[COLUMNS].to_numpy(float), atol=1e-6).any())


@WEAKENED
def test_one_patient_who_leaves_between_landmarks_is_not_the_difference(min_cell):
    """Everyone else has a second visit, so the landmarks are far apart in all but the columns that never change."""
    table = cohort(200).assign(day=0)
    table.loc[0, "time"] = 5
    study = study_of(min_cell, data={"visit_time": "day"}, prediction={"landmarks": [0, 8]}, **EVERYONE)
    heard = overheard(study, pd.concat([table, table[1:].assign(day=7, a=table["a"][1:] + 1)]))
    (first,) = totals(heard, study)
    assert gives(2 * first - of_kind(heard, InputSums)[0][1][:, 1], table.loc[0]) == (min_cell == 1)
    assert first[0] == pytest.approx(table["a"].sum())


@WEAKENED
@pytest.mark.parametrize("few", ["patients", "values"])
def test_a_test_set_of_one_is_not_summed(min_cell, few):
    table = cohort(200).assign(part=np.where(np.arange(200) < (1 if few == "patients" else 50), "test", "train"))
    table.loc[1:49, COLUMNS[1:]] = np.nan
    study = study_of(min_cell, data={"split": "part"})
    heard = overheard(study, table)
    assert gives(totals(heard, study)[1], table.loc[0]) == (min_cell == 1)
    ((question, answer),) = of_kind(heard, CharacteristicSums)
    assert question.split(study, answer)[1]["ranks"][1:].any() == (min_cell == 1)


@WEAKENED
def test_one_new_test_patient_is_not_the_difference_between_two_runs(min_cell):
    """Many training patients are new too, so the run goes ahead."""
    table = cohort(240).assign(part=np.where(np.arange(240) < 60, "test", "train"))
    study, earlier, found = study_of(min_cell, data={"split": "part"}), {}, []
    for own in (table[1:200], table):
        site, heard = Workspace(study, surlon.read_records(study, own)), []

        def ask(question, site=site, heard=heard):
            heard.append((question, site.ask(question)))
            return heard[-1][1]

        site.earlier, sets = earlier, described_sets(study)
        rows = describe(ask, study, sets, fit_scaling(site.ask, study, sets[0]).scaling, np.array([365.0])).rows
        found.append(totals(heard, study)[1])
        earlier = {"first": fingerprint_of(site)}
    assert gives(found[1] - found[0], table.loc[0]) == (min_cell == 1)
    assert {row.set for row in rows} == ({"all", "train", "test"} if min_cell == 1 else {"train"})


@pytest.mark.parametrize("weakened", [True, False], ids=["weakened", "default"])
@pytest.mark.parametrize("grades", [2, 3, 4])
def test_no_mix_of_a_splines_terms_is_one_patients(weakened, grades, monkeypatch):
    """All but two patients have one of a few grades. Without the rule, the knots would leave a term to the two."""
    table = cohort(1000).assign(a=np.append([grades + 0.0, grades + 1], np.arange(998) % grades))
    if weakened:
        monkeypatch.setattr("surlon.estimation.splines._knots", lambda *_: np.arange(grades + 2.0))
    assert (largest_leverage(study_of(model={"splines": ["a"]}, **EVERYONE), table) > 0.5) == weakened
