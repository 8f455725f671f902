"""Who trains, validates and tests. A role depends on the study's seed and the patient alone, never on the site."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from surlon.core.bundle import Bundle
from surlon.data.cohort.records import Records
from surlon.study.schema import Study
from surlon.survival.outcome import Cause

INNER_FOLDS = 5
MOST_BATCHES = 1024


class Purpose(IntEnum):
    """Independent streams of a patient's pseudo-random numbers."""

    TEST = 1
    VALIDATION = 2
    BATCH = 3
    SITE = 4


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: a bijection in which every input bit affects every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def uniform(keys: NDArray[np.uint64], seed: int, purpose: Purpose) -> NDArray[np.float64]:
    """One number in [0, 1) for each patient."""
    salt = scramble(scramble(np.array([seed], np.uint64)) + np.uint64(purpose))
    return (scramble(keys ^ salt) >> np.uint64(11)) * 2.0**-53


def training_keys(records: Records, study: Study) -> NDArray[np.uint64]:
    """Behind inner folds, batches and dropout. The follow-up time is mixed in, so that an id alone does not give them.

    The test set follows the id alone, so that a patient stays in it when their follow-up is brought up to date.
    """
    if records.time is None:
        return records.keys
    # In a unit of the study's own, and with steps that no round number lies on.
    steps = np.floor(records.time / study.prediction.horizons[0] * 2**12 + np.pi).astype(np.int64)
    return scramble(records.keys ^ scramble(steps.view(np.uint64)) ^ np.uint64(records.draw))


class Selection(Bundle):
    """A set of patients that every site can work out for itself."""

    role: Literal["train", "test", "all"]
    fold: int = Field(0, ge=0)
    """Which test set `train` and `test` refer to."""
    inner: int | None = Field(None, ge=0, lt=INNER_FOLDS)
    """Leave out this inner fold or, with `validation`, keep only it."""
    validation: bool = False
    batch: int = Field(0, ge=0)
    batches: int = Field(1, ge=1, le=MOST_BATCHES)
    # Left out at None, so that a private question is byte for byte the one whose answer a ledger holds.
    cause: Cause | None = Field(None, exclude_if=lambda cause: cause is None)
    """Whose hazard the patients' outcomes are read for: see `Outcome.of`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch >= self.batches or (self.validation and self.inner is None):
            raise ValueError("no such batch or inner fold")
        return self

    @property
    def whole(self) -> "Selection":
        """The set of which this may be an inner fold or a batch."""
        return Selection(role=self.role, fold=self.fold, cause=self.cause)

    def has_competing(self, study: Study) -> bool:
        """Whether the outcomes keep both causes. For one cause's hazard, the other one censors."""
        return study.data.has_competing and self.cause is None

    def mask(self, records: Records, study: Study) -> NDArray[np.bool_]:
        def part(purpose: Purpose, parts: int) -> NDArray[np.int64]:
            keys = records.keys if purpose == Purpose.TEST else training_keys(records, study)
            return (uniform(keys, study.seed, purpose) * parts).astype(np.int64)

        if self.role == "all":
            chosen = np.ones(len(records), bool)
        else:
            if records.held_out is not None:
                test = records.held_out
            elif study.evaluation.leave_site_out:
                test = np.full(len(records), records.own_fold == self.fold)
            elif study.evaluation.folds:
                test = part(Purpose.TEST, study.evaluation.folds) == self.fold
            else:
                test = uniform(records.keys, study.seed, Purpose.TEST) < study.evaluation.test_fraction
            chosen = test == (self.role == "test")
        if self.inner is not None:
            chosen &= (part(Purpose.VALIDATION, INNER_FOLDS) == self.inner) == self.validation
        if self.batches > 1:
            chosen &= part(Purpose.BATCH, self.batches) == self.batch
        return chosen


EVERYONE = Selection(role="all")


def at_a_site(study: Study, records: Records, name: str, roster: Sequence[str]) -> tuple[Study, Records]:
    """Under `leave_site_out`, with the site's own fold. It has none if only a few end in some way."""
    study = study.at_sites(roster)
    if not study.evaluation.leave_site_out:
        return study, records
    cohort = records.outcome.take(np.any([records.at_risk(start) for start in study.prediction.starts], axis=0))
    endings = np.bincount(cohort.event + 2 * (0 if cohort.competing is None else cohort.competing))
    tested = cohort.event.any() and endings[endings > 0].min() >= study.privacy.min_cell
    return study, replace(records, own_fold=study.federation.sites.index(name) if tested else None)


def trainings(study: Study) -> list[Selection]:
    """The patients of each model that the study trains. The last one is delivered."""
    folds = [Selection(role="train", fold=fold) for fold in range(study.held_out_folds)]
    return folds if len(folds) == 1 else [*folds, EVERYONE]


def hazards(study: Study) -> list[Selection]:
    """`trainings`, and the same again for a competing event's model."""
    causes: list[Cause | None] = [None, "competing"] if study.data.has_competing else [None]
    return [training.replace(cause=cause) for training in trainings(study) for cause in causes]


def tests(study: Study) -> list[Selection]:
    return [Selection(role="test", fold=fold) for fold in range(study.held_out_folds)]


def is_of_the_study(selection: Selection, study: Study) -> bool:
    """Whether it is everyone, a test set, or a training set or a part of one."""
    whole = selection.whole.replace(cause=None)
    if selection.cause and not study.data.has_competing:
        return False
    return whole in (EVERYONE, *trainings(study)) or selection in tests(study)
