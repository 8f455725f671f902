import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from surlon.reports.closing import print_summary
from surlon.reports.content import CsvFile, PrivacySummary, Section
from surlon.reports.folder import write_results
from surlon.reports.model_card import as_text, write_model_card

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"\\`*_[]<>|~#&$!()-+=.:1a \n", "<b>", "&amp;", "1. ", "---", "[a](b)", "a_b", "__"]
DIAGNOSIS = {"column": "dx", "from": ["MCI"], "to": ["AD"], "competing": ["dead"], "confirm_visits": 2}
VISITS = {"patient": "id", "visit_time": "month", "time": None}


def card_of(summary, folder):
    write_model_card(summary, folder / "card.md")
    return (folder / "card.md").read_text(encoding="utf-8")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip))
def test_any_text_is_shown_as_it_is(text):
    for frame in ("{}", "- {}", "| {} |\n|---|"):
        lines = [token for token in MARKDOWN.parse(frame.format(as_text(text))) if token.type == "inline"]
        assert [[(part.type, part.content) for part in line.children] for line in lines] == [
            [("text", " ".join(text.split()))]
        ]


def test_the_card_has_every_item_of_the_checklist_and_the_runs_figures(summary, tmp_path):
    card = card_of(summary, tmp_path)
    headings = re.findall(r"^## .*\((.*)\)$", card, re.MULTILINE)
    assert {int(item) for item in re.findall(r"\d+", " ".join(headings))} == set(range(1, 28))
    row = summary.evaluation.find("auc", 6, 24)
    assert f"| {row.value:.3f} ({row.lower:.3f} to {row.upper:.3f}) |" in card
    assert f"300 patients, of whom {summary.flow.events[0]} had the event" in card
    assert "**TO DO:** Funding" in card
    assert not re.search("<(script|img src=x|i>|u>)", MARKDOWN.render(card))


@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        ({"evaluation": None}, "has not been validated", "AUC"),
        ({"tested_on": "New patients."}, "the external validation of", "The validation is internal"),
        ({"privacy": PrivacySummary(epsilon=8, delta=1e-5)}, "ε = 8 at δ = 1e-05", "privacy was off"),
    ],
)
def test_the_card_fits_the_kind_of_run(summary, tmp_path, changes, said, unsaid):
    card = card_of(summary.replace(**changes), tmp_path)
    assert said in card
    assert unsaid not in card
    assert unsaid in card_of(summary, tmp_path)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"entry": "referral"}, "at risk only after the time in referral"),
        (VISITS | {"stop": "end"}, "its time in end. Times are in months. No competing event"),
        (
            VISITS | {"event": None, "outcome": DIAGNOSIS},
            "dx to AD, seen at 2 visits in a row. It is dated at the visit",
        ),
        (VISITS | {"event": None, "outcome": DIAGNOSIS}, "A competing event (dead) rules"),
        ({"competing_time": "died"}, "A competing event rules"),
        ({"include": {"x": {"min": 0, "max": 2.5}}}, "x must be at least 0 and at most 2.5."),
        ({"include": {"arm": {"values": ["a", "b"]}}}, "arm must be a or b."),
    ],
)
def test_the_card_describes_the_studys_patients_and_outcome(summary, tmp_path, data, said):
    card = card_of(summary.replace(study=summary.study.with_settings(data=data)), tmp_path)
    assert said in " ".join(card.split())


def test_a_sections_flag_and_table_reach_every_reader(summary, tmp_path, capsys):
    table = pd.DataFrame({"term": ["=age", "sex"], "n": [3, 4], "p": [0.5, None]})
    extra = Section(title="Ratios", flags=["Confounded."], files=[CsvFile.of("ratios.csv", table)])
    summary = summary.replace(extra_sections=(extra,), curves=())
    write_results(tmp_path, summary)
    print_summary(summary)
    page, card = ((tmp_path / name).read_text(encoding="utf-8") for name in ("report.html", "model_card.md"))
    assert page.index("Warning: Confounded.") < page.index("Given two test patients")
    assert card.index("Confounded.") < card.index("Given two test patients")
    assert capsys.readouterr().out.endswith("Warning: Confounded.\n")
    assert (tmp_path / "ratios.csv").read_text().splitlines() == ["term,n,p", "'=age,3,0.5", "sex,4,"]
    links = re.findall(r'(?:href|src)="(?!#|data:)([^"]+)"', page + MARKDOWN.render(card))
    assert {"ratios.csv", "figures/calibration-6.pdf", "figures/risk-groups-0.svg"} <= set(links)
    assert [link for link in links if not (tmp_path / link).exists()] == []
