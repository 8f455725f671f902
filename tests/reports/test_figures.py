import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from surlon.reports.charts import draw
from surlon.reports.content import Chart, Section, Series
from surlon.reports.figures import draw_figures

NASTY = "$\\oops{$ <b>&\x00東京"


def texts(svg):
    return {each.text: each for each in ElementTree.fromstring(svg).iterfind(".//{*}text")}


def exported(folder, *charts):
    return next(draw_figures([Section(title="", charts=charts)], folder / "figures"))


def test_users_text_stays_text_and_names_no_other_folder(tmp_path):
    line = Series(x=(0, 1), y=(0, 1), label="_first", name="=1+1")
    chart = Chart(title="../../x", x_label=NASTY, y_label="y", series=[line])
    drawn = exported(tmp_path, chart, chart.replace(title="X"), chart.replace(title="東京"))
    assert [each.stem for each in drawn] == ["figures/x", "figures/x-2", "figures/figure"]
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 9
    svg = (tmp_path / "figures" / "x.svg").read_bytes()
    assert {"../../x", "_first", NASTY.replace("\x00", " ")} <= set(texts(svg))
    assert base64.b64decode(drawn[0].address.split(",")[1]) == svg
    assert (tmp_path / "figures" / "x.pdf").read_bytes().startswith(b"%PDF")
    assert set(pd.read_csv(tmp_path / "figures" / "x.csv")["series"]) == {"'=1+1"}


def test_the_numbers_are_not_thinned_as_the_drawing_is(tmp_path):
    x, y = np.arange(5000.0), np.random.default_rng(0).normal(size=5000)
    exported(tmp_path, Chart(title="a", x_label="", y_label="", series=[Series(x=x, y=y, bounds=(y - 1, y + 1))]))
    numbers = pd.read_csv(tmp_path / "figures" / "a.csv")
    np.testing.assert_allclose(numbers[["x", "y", "lower", "upper"]].T, [x, y, y - 1, y + 1])
    assert (tmp_path / "figures" / "a.svg").stat().st_size < 60_000


def test_a_forest_plot_has_each_ratio_in_its_row_on_a_log_axis(tmp_path):
    ratios = Series(x=(4, 1.012), y=(1, 0), bounds=((0.4, 1.002), (12, 1.022)), style="points")
    chart = Chart(title="f", x_label="", y_label="", series=[ratios], rows=("age", "sex=M"), log="x", reference=1)
    exported(tmp_path, chart)
    found = texts((tmp_path / "figures" / "f.svg").read_bytes())
    top = [float(found[text].get("y")) for text in ("age", "1.012 (1.002 to 1.022)", "sex=M", "4.00 (0.40 to 12.00)")]
    assert top[0] == pytest.approx(top[1], abs=1)
    assert top[0] + 10 < top[2] == pytest.approx(top[3], abs=1)
    half, one, two = (float(found[tick].get("x")) for tick in ("0.5", "1", "2"))
    assert one - half == pytest.approx(two - one)
    assert pd.read_csv(tmp_path / "figures" / "f.csv")["row"].tolist() == ["sex=M", "age"]


def test_a_figure_is_the_same_every_time():
    chart = Chart(title="a", x_label="", y_label="", series=[Series(x=(0, 1), y=(0, 1))])
    files = draw(chart, ("svg", "pdf"))
    assert files == draw(chart, ("svg", "pdf"))
    assert not re.search(rb"CreationDate|dc:date", b"".join(files.values()))
