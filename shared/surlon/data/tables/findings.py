"""What reading has found wrong or worth knowing, gathered so that one pass reports all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from surlon.core.errors import UserError

EXAMPLES = 10


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    """Each stops a run."""
    notes: list[str] = field(default_factory=list)
    """What was read in a way that the user should know of. Like problems they name patients, so they stay local."""

    def problem(self, message: str) -> None:
        if message not in self.problems:
            self.problems.append(message)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def add(self, others: "Findings") -> None:
        self.problems += [message for message in others.problems if message not in self.problems]
        self.notes += [message for message in others.notes if message not in self.notes]

    def problem_at_each(self, cases: Sequence[int] | NDArray[Any], describe: Callable[[int], str]) -> None:
        """The first few cases of one kind in full, and how many more there are."""
        more = f" ({len(cases) - EXAMPLES:,} more like this.)"
        for count, case in enumerate(cases[:EXAMPLES], start=1):
            self.problem(describe(case) + (more if count == EXAMPLES < len(cases) else ""))

    def raise_problems(self) -> None:
        if self.problems:
            heading = [f"the data has {len(self.problems)} problems."] if len(self.problems) > 1 else []
            raise UserError("\n".join(heading + self.problems))
