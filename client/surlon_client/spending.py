"""What an audit log says of the privacy budget. It is the record against which a ledger is checked."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from surlon_client.audit import Entry, entries_in


@dataclass(frozen=True)
class Cost:
    study: str
    name: str
    epsilon: float
    delta: float
    time: str
    colluding_sites: int | None = None
    worst_epsilon: float | None = None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        """From the line of a charge, or of a private study's approval."""
        given = {key: entry[key] for key in ("study", "name", "epsilon", "delta", "time")}
        return cls(**given, colluding_sites=entry.get("colluding_sites"), worst_epsilon=entry.get("worst_epsilon"))


@dataclass
class Spending:
    costs: dict[str, Cost] = field(default_factory=dict)
    """Of each study that has been charged."""
    answers: dict[str, int] = field(default_factory=dict)
    """How many noisy answers each has had, by the ledger's own notes."""
    replies: dict[str, int] = field(default_factory=dict)
    """0.1.0 made no such notes. For its studies, the most questions that one run had answered."""
    closed: set[str] = field(default_factory=set)
    """Studies that were open while an amount was spent of which only the total is known."""
    in_doubt_since: str | None = None
    """The time of the backup from which a lost ledger was restored, unless it has been settled."""

    def given(self, study: str) -> int:
        return max(self.answers.get(study, 0), self.replies.get(study, 0))


def spending_in(log: Path) -> Spending:
    return spending_of(entries_in(log, first_replies=True))


def spending_of(entries: Iterable[Entry]) -> Spending:
    spending, approved = Spending(), dict[str, Cost]()
    answered = defaultdict[tuple[str, str], set[int]](set)
    for entry in entries:
        match entry:
            case {"event": "approved", "study": study, "name": _, "epsilon": float() | int(), "delta": _}:
                approved[study] = Cost.of(entry)
            case {"event": "charged", "study": study, "name": _, "epsilon": _, "delta": _}:
                spending.costs[study] = Cost.of(entry)
                spending.answers.setdefault(study, 0)
            case {"event": "noised", "study": study, "answers": answers}:
                spending.answers[study] = max(spending.answers.get(study, 0), answers)
            case {"event": "reply", "kind": "question", "code": "ok", "study": study, "run": run, "number": n} if (
                study in approved
            ):
                spending.costs.setdefault(study, approved[study])
                (numbers := answered[study, run]).add(n)
                spending.replies[study] = max(spending.replies.get(study, 0), len(numbers))
            case {"event": "restored", "ledger": "presumed" | "unsettled", "backup_time": time}:
                spending.in_doubt_since = spending.in_doubt_since or time
            case {"event": "settled", "closed": closed}:
                spending.closed.update(closed)
                spending.in_doubt_since = None
    return spending
