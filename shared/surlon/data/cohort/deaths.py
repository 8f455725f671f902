"""Deaths that a table shows and its study counts as censoring. That gives net risk, which overstates the real one."""

import json
import re
from dataclasses import dataclass
from typing import Any

from surlon.core.spelling import listed, words
from surlon.data.cohort.visits import Visits
from surlon.study.data import CENSORED_CODES, EVENT_CODES

YES_CODES = (*EVENT_CODES, "dead", "died", "deceased")
NO_CODES = (*CENSORED_CODES, "alive", "living")
"""What `[data] competing_event` may hold."""

_DEATH = r"death|(?<!stu)(?<!bo)died|dead(?!line| ?space)|deceased?|mortality|\bdth|\bdod\b|\bd ?time\b"
_NOT_OWN = r"mother|father|parent|\bsib|spouse|partner|child|fet[au]|famil|\bcell|\bnot d|risk|score|pred|prob"
_NO_CAUSE = rf"is|has|all|any|cause|event|status|flag|in|hospital|\d*(d|m|y|days?|months?|years?)?|{_DEATH}"
_NET_RISK = "net risk: the risk if nobody could die, which is higher than the share of patients who have the event"


def names_death(text: str) -> bool:
    """Whether a column's name, or a value, speaks of the patient's own death."""
    return bool(re.search(_DEATH, words(text))) and not re.search(_NOT_OWN, words(text))


def names_any_death(text: str) -> bool:
    """`died_30d` does. `cancer_death` does not, and other deaths compete with it."""
    return names_death(text) and all(re.fullmatch(_NO_CAUSE, word) for word in words(text).split())


@dataclass(frozen=True)
class Doubt:
    """Something other than the event that ends the follow-up of patients who count as censored."""

    column: str
    finding: str
    settings: dict[str, Any]
    """The keys under `[data]` that would make it a competing event. Empty if the column cannot serve as it is."""
    is_death: bool = True

    @property
    def remedy(self) -> str:
        if not self.settings:
            return (
                "name in [data] competing_event a 0/1 column of deaths, or in competing_time their times, with the "
                "unit and origin of the other times"
            )
        keys = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in self.settings.items())
        return f"set [data] {' and '.join(keys)}"


def report_doubts(visits: Visits, doubts: list[Doubt], *, trains: bool) -> None:
    """Training waits for a decision on deaths. A model that exists is what it is, so its evaluation gets a note."""
    data, findings = visits.data, visits.findings
    for doubt in doubts[:1]:
        if not doubt.is_death:
            findings.note(f"{doubt.finding} If it rules the event out, it is a competing event: {doubt.remedy}.")
        elif trains:
            findings.problem(
                f"{doubt.finding} That gives {_NET_RISK}. To make death a competing event, {doubt.remedy}. To keep it "
                "as censoring, set censor_deaths = true."
            )
        else:
            findings.note(f"{doubt.finding} The figures are of {_NET_RISK}.")
    if deaths := list(filter(names_death, data.censored_values or ())):
        findings.note(
            f"[data] censored_values lists {listed(deaths)}. That gives {_NET_RISK}. To predict that share, move it to "
            "competing_values."
        )
    elif data.censor_deaths:
        findings.note(f"[data] censor_deaths is set. That gives {_NET_RISK}.")
    elif len(codes := data.censored_values or ()) > 1 and not data.has_competing:
        findings.note(
            f"Several codes count as censoring ({listed(codes)}). If one of them rules the event out, as death does, "
            "move it to [data] competing_values. Otherwise the model gives net risk, which is too high."
        )
