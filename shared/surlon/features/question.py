"""A question: a named, typed request whose answer is summed over the sites.

The base class stands in this layer so that a feature group can define the sums that it needs.
"""

from abc import abstractmethod
from collections.abc import Collection
from math import prod
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Bundle
from surlon.features.workspace import Workspace
from surlon.study.schema import Study


class Question(Bundle):
    """A site can answer from the question, the approved study and its own data alone.

    Its fields travel to every site, and the coordinator gets the sum of what `compute` returns there.

    Examples:
        >>> class VisitTotal(Question):
        ...     reveals = "how many visits the site's patients have"
        ...
        ...     def shape(self, study):
        ...         return (1,)
        ...
        ...     def compute(self, site):
        ...         return [len(site.records.visit_time)]
    """

    reveals: ClassVar[str]
    """What the answer holds, in words that a hospital's privacy officer reads at approval."""
    wide: ClassVar[bool] = False
    """Whether the sum needs 128-bit fixed point (64 fractional bits) instead of 64-bit (32 fractional bits)."""

    batched: ClassVar[bool] = False
    """Whether it may ask about one batch of the training patients."""

    @classmethod
    def quota(cls, study: Study) -> int:
        """How many different questions of this kind a site answers for one model of an exact study, over all runs.

        Where that costs little, it leaves room for a second run that differs, as one on a GPU does by its rounding.
        """
        return 64

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        """Whether the study can need this sum. Approval lists those that it can, and a site refuses the others."""
        return True

    @abstractmethod
    def shape(self, study: Study) -> tuple[int, ...]:
        """The shape of the answer. It never depends on data."""

    @abstractmethod
    def compute(self, site: Workspace) -> NDArray[Any]:
        """One site's part of the sum."""

    def check(self, study: Study) -> None:
        """Raise `ValueError` if the question asks for more than the approved study allows. A site then refuses it."""


def split_answer(answer: NDArray[np.float64], shapes: Collection[tuple[int, ...]]) -> list[NDArray[np.float64]]:
    """Views of the arrays that lie end to end in a flat answer."""
    parts = np.split(answer, np.cumsum([prod(shape) for shape in shapes])[:-1])
    return list(map(np.reshape, parts, shapes))


class Ask(Protocol):
    """Puts a question to some sites, and returns the sum of their answers."""

    def __call__(self, question: Question, /) -> NDArray[np.float64]: ...
