"""Where a comparison's patients come from."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
import pandas as pd

from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.study.schema import Study
from surlon_sim.cohorts.synthetic import SyntheticCohort


class Source(Protocol):
    """It is sent to every worker with every cell, so it says how to get the records and does not hold them."""

    fresh: ClassVar[bool]
    """Whether each seed has patients of its own."""

    def records(self, study: Study) -> Records: ...

    def fingerprint(self, study: Study) -> str:
        """Text that changes whenever the records do."""


@dataclass(frozen=True)
class TableSource:
    """The study's own data, or `data` in its place."""

    fresh: ClassVar[bool] = False
    data: pd.DataFrame | Path | str | None = field(default=None, compare=False)
    token: str = field(default_factory=secrets.token_hex)
    """Keeps a worker from reusing what it read for an earlier comparison."""

    def records(self, study: Study) -> Records:
        return _read(self, _Reading(study.with_settings(seed=0)))

    def fingerprint(self, study: Study) -> str:
        records, digest = self.records(study), hashlib.sha256()
        for name in Records.__dataclass_fields__:
            if isinstance(values := getattr(records, name), np.ndarray):
                digest.update(np.ascontiguousarray(values.astype(str) if values.dtype == object else values).data)
        return digest.hexdigest()


def reading_of(study: Study) -> str:
    """The settings that reading depends on."""
    return study.model_dump_json(include={"data", "scans", "simulation"})


@dataclass(frozen=True)
class _Reading:
    """A study, equal to any other that reads the same records."""

    study: Study

    def __hash__(self) -> int:
        return hash(reading_of(self.study))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reading) and reading_of(self.study) == reading_of(other.study)


@lru_cache(maxsize=4)
def _read(source: TableSource, reading: _Reading) -> Records:
    return read_records(reading.study, source.data)


@dataclass(frozen=True)
class SyntheticSource:
    """A new cohort for each seed."""

    fresh: ClassVar[bool] = True
    make: Callable[..., SyntheticCohort]
    """Takes the number of patients, the seed and `options`."""
    patients: int
    options: tuple[tuple[str, object], ...] = ()

    def cohort(self, seed: int) -> SyntheticCohort:
        return _simulated(self, seed)

    def records(self, study: Study) -> Records:
        return self.cohort(study.seed).records(study)

    def fingerprint(self, study: Study) -> str:
        return f"{self.make.__name__} {self.patients} {self.options}"


@lru_cache(maxsize=1)
def _simulated(source: SyntheticSource, seed: int) -> SyntheticCohort:
    return source.make(source.patients, seed, **dict(source.options))


def _as_read(study: Study, variant: Study) -> Study:
    """The variant with the study's own inputs. Those that it leaves out are dropped after reading."""
    whole = study.data
    inputs = {"numeric": whole.numeric, "categorical": whole.categorical, "image": variant.data.image or whole.image}
    scans = variant.scans if variant.data.image else study.scans
    return variant.model_copy(update={"data": variant.data.model_copy(update=inputs), "scans": scans})


def fingerprints(source: Source, study: Study, variants: Sequence[Study]) -> list[str]:
    """One for each variant, which may read other scans or another column of sites."""
    readings = [_Reading(_as_read(study, variant)) for variant in variants]
    found = {reading: source.fingerprint(reading.study) for reading in dict.fromkeys([_Reading(study), *readings])}
    return [found[_Reading(study)] + found[reading] for reading in readings]


def variant_records(source: Source, study: Study, variant: Study) -> Records:
    """The study's patients, in the study's folds, with the variant's inputs."""
    data, records = variant.data, source.records(_as_read(study, variant))
    if not data.patient:  # Without ids, a fold follows the content of the row.
        records = replace(records, keys=source.records(study).keys)
    records = replace(records, had_input=records.has_input)
    if not data.images:
        records = replace(records, scans=None, scan_index=np.full(len(records.scan_index), -1))
    return replace(
        records,
        numeric=records.numeric[:, [study.data.numeric.index(name) for name in data.numeric]],
        categorical=records.categorical[:, [list(study.data.categorical).index(name) for name in data.categorical]],
    )
