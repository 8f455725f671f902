import csv

import pandas as pd
import pytest

from surlon.reports.csv_files import write_csv


def written(frame, path):
    write_csv(frame, path)
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", " =1", "-1\n+2"])
def test_a_formula_stays_text(tmp_path, text, dtype):
    frame = pd.DataFrame({text: pd.Series([text, "plain"], dtype=dtype)})
    assert written(frame, tmp_path / "out.csv") == [[f"'{text}"], [f"'{text}"], ["plain"]]
    assert frame.iloc[0, 0] == text


def test_ordinary_ids_and_negative_numbers_are_untouched(tmp_path):
    ids = ["0412", "sub-01", "-5", "-1.5e-3", "Zürich, Süd", "a\r=1+1"]
    rows = written(pd.DataFrame({"patient": ids, "score": -0.5}), tmp_path / "out.csv")
    assert rows[1:] == [[patient, "-0.5"] for patient in ids]
