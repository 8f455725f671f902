"""The folder that an explanation leaves."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from surlon.core.wording import in_words
from surlon.explanation.parts import PARTS, risk_text
from surlon.explanation.results import Explanation
from surlon.explanation.statuses import in_sentences
from surlon.reports.csv_files import write_csv
from surlon.reports.page import write_page
from surlon.reports.verdict import Verdict, net_risk

PAGE = "explanation.html"
_NOTABLE_EFFECT = 0.05
_MOST_NAMED = 3
_RISKS = ("risk", "competing_risk")
_POOLED = "The model has no baseline hazard for this patient's site, so the level of risk is that of all sites."
_NOT_CAUSES = (
    "This page shows what the model responds to, not what causes the disease. The report of the run that trained it "
    "says how far it can be trusted. The page holds one patient's data: keep it as you would their record."
)


def write_explanation(found: Explanation, out: Path) -> None:
    parts, case = [part(found) for part in PARTS], found.case
    out.mkdir(parents=True, exist_ok=True)
    for part in parts:
        for name, content in part.files.items():
            if isinstance(content, pd.DataFrame):
                write_csv(content, out / name)
            elif isinstance(content, bytes):
                (out / name).write_bytes(content)
            else:
                content.to_filename(out / name)
    last = case.when(case.history.visit_time[-1])
    facts = case.study.name, f"{case.study.model.kind} model", f"latest visit used: {last}"
    sections = [section for part in parts for section in part.sections]
    title = f"Patient {case.history.patients[0]}"
    write_page(out / PAGE, title, facts, outlook(found), (_NOT_CAUSES, *found.notes), sections)


def outlook(found: Explanation) -> Verdict:
    """The statement that opens the page."""
    case, rows = found.case, found.explained.dropna(subset="survival")
    within = [f" within {case.study.data.duration(horizon)}" for horizon in rows["horizon"]]
    risks, others = ([risk_text(risk) + when for risk, when in zip(rows[name], within, strict=True)] for name in _RISKS)
    headline = f"If event-free at {case.when(case.at)}, the predicted risk of the event is {risks[0]}."
    findings = [f"It is {in_words(risks[1:])}."] if risks[1:] else []
    if found.competing_contributions is None:
        findings += _drivers(found.contributions, "the risk")
    else:
        # What raises the event's hazard can lower its risk, by raising the other hazard more.
        findings += _drivers(found.contributions, "the event's hazard")
        findings.append(f"The risk that a competing event comes first is {in_words(others)}.")
        findings += _drivers(found.competing_contributions, "the competing hazard")
    cautions = in_sentences(found.explained["status"], case.study)
    cautions += [_POOLED] * ("pooled" in set(rows.get("baseline", ())))
    return Verdict("unknown", headline, tuple(findings), (*cautions, *net_risk(case.study)))


def _drivers(contributions: pd.DataFrame, of: str) -> Iterator[str]:
    for sign, verb in ((1, "raised"), (-1, "lowered")):
        inputs = contributions[sign * contributions["contribution"] >= _NOTABLE_EFFECT].head(_MOST_NAMED)
        if len(contributions) > 1 and (named := [f"{row.input} ({row.value})" for row in inputs.itertuples()]):
            yield f"Compared with the average patient, {of} is {verb} most by {in_words(named)}."
