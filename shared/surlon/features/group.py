"""A feature group: some columns of the linear score, with all that is particular to them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.cells import NullModel
from surlon.features.question import Ask, Question
from surlon.features.scaling import Scaling, Statistics
from surlon.features.workspace import Workspace
from surlon.study.schema import Study


class Column(NamedTuple):
    """One feature of the linear score.

    Examples:
        >>> Column("age squared", block="squares").patch
        -1
    """

    name: str
    block: str
    """The columns of a block share a prior scale."""
    patch: int = -1
    """The patch of the scan that it describes, if any. A patch's columns share a further factor."""
    shares_spread: bool = False
    """Whether the block has one spread, so that empty background is not blown up to the size of anatomy."""
    fineness: float = 0
    """A privacy budget pays for blocks from coarse to fine. Those at 0 are always in, and those at ∞ never."""
    centre: float = 0
    """A public guess at its mean, from which private normalisation starts."""
    most_gain: float = np.inf
    """How far private normalisation may magnify it."""
    input: int = -1
    """The place among the study's inputs of the one that it describes, if any. An input's columns share a factor."""
    scale: float = 1
    """Its prior scale before any outcome is seen, with `[model] summaries`."""


@dataclass(frozen=True, eq=False)
class FeatureGroup(ABC):
    """Subclass it with `columns` and `values`, and list the class in a `ModelKind`'s `features`.

    The columns are centred and scaled for you, exactly or privately, and stored with the model.

    Args:
        study: The study.
        scaling: The pooled means and spreads of the inputs, and every group's `statistics`.

    Examples:
        >>> class VisitCount(FeatureGroup):
        ...     name = "visits"
        ...
        ...     def columns(self):
        ...         return [Column("visits so far", block="visits")]
        ...
        ...     def values(self, records, encoded, visits):
        ...         return (visits - records.offsets[records.owner[visits]] + 1.0)[:, None]
    """

    study: Study
    scaling: Scaling

    name: ClassVar[str]
    """The key of its statistics in a model file."""
    questions: ClassVar[tuple[type[Question], ...]] = ()
    """The sums that it asks for. A site answers them only in a study whose model has this group."""
    reads_scans: ClassVar[bool] = False
    """If so, a study without scans leaves it out."""
    centres_itself: ClassVar[bool] = False
    """Whether `fit` centres its columns, from sums of scans that are weighted by `scan_shares`.

    The patches' totals are then weighted alike, and its columns' totals are not asked for. Where most patients keep to
    one schedule of visits, either would differ from the group's own sums by the few who do not.
    """
    rows_in_a_block: ClassVar[int] = 2**62
    """The most rows to ask of `values` at once."""

    @classmethod
    def for_study(cls, study: Study) -> "tuple[type[FeatureGroup], ...]":
        """The groups that take this one's place in a study's linear score. By default it is itself."""
        return (cls,)

    @property
    def statistics(self) -> Statistics:
        """What `screen` and `fit` have returned. A private study calls neither."""
        return self.scaling.groups.get(self.name, {})

    @abstractmethod
    def columns(self) -> list[Column]:
        """It is also called before there are any `statistics`."""

    @abstractmethod
    def values(self, records: Records, encoded: Any, visits: NDArray[np.int64]) -> Floats:
        """(len(visits), columns) as known at each of `visits`, from no later visit and no other patient.

        NaN stands for the training mean. `encoded` is `encode(records)`.
        """

    def encode(self, records: Records) -> Any:
        """Costly work on each visit by itself, such as reading its scan. A site keeps it between questions."""
        return None

    @property
    def encoding_key(self) -> Hashable:
        """Changes whenever `encode` would."""
        return self.scaling.contents()

    def encoded_at(self, site: Workspace) -> Any:
        return site.keep(("encoded", self.name), self.encoding_key, lambda: self.encode(site.seen))

    def screen(self, ask: Ask, null: NullModel) -> Statistics:
        """Statistics that depend on outcomes. They are found again within each inner fold, with the same `columns`.

        `values` must work without them too.
        """
        return {}

    def fit(self, ask: Ask, selection: Selection) -> Statistics:
        """Statistics that use no outcome."""
        return {}

    def slope_components(self, ask: Ask, selection: Selection) -> Floats:
        """(patterns, 2, columns) directions of steady change, each as a mix of changes and a mix of slopes."""
        return np.zeros((0, 2, len(self.columns())))

    def measured(self, records: Records, encoded: Any, visits: NDArray[np.int64]) -> Floats:
        """What private normalisation takes the moments of."""
        return self.values(records, encoded, visits)

    def with_moments(self, centre: Floats, gain: Floats) -> tuple[Scaling, Floats, Floats]:
        """From the moments of `measured`: the inputs' scaling, and the mean and gain left for the columns."""
        return self.scaling, centre, gain

    def typical_scans(self, scans: NDArray[np.float32], times: Floats, mean: Floats) -> NDArray[np.float32]:
        """For an explanation: `scans` at `times`, altered until the columns have their `mean` (NaN if unknown)."""
        return scans

    def usual_course(self, scans: NDArray[np.float32], elapsed: Floats) -> NDArray[np.float32]:
        """For an explanation: `scans`, each changed as the average patient's does in its `elapsed` time."""
        return scans
