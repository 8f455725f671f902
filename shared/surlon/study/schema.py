"""A study: the data, the model, what to predict, and how to train and evaluate."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from surlon.core.errors import UserError
from surlon.core.settings import Section
from surlon.core.spelling import listed
from surlon.study.data import DataSettings
from surlon.study.evaluation import EvaluationSettings
from surlon.study.federation import FederationSettings
from surlon.study.kinds import BUILT_IN, SCANS, ModelKind, find_kind
from surlon.study.model import ModelSettings
from surlon.study.prediction import PredictionSettings
from surlon.study.privacy import PrivacySettings
from surlon.study.scans import Method, ScanSettings
from surlon.study.simulation import SimulationSettings
from surlon.study.training import TrainingSettings

_MOST_SUBGROUPS = 64
_OVERRIDDEN_BY = {
    ("evaluation", "folds"): ("evaluation", {"test_fraction"}),
    ("evaluation", "leave_site_out"): ("evaluation", {"test_fraction"}),
    ("data", "split"): ("evaluation", {"test_fraction"}),
    ("data", "site"): ("simulation", {"sites", "partition"}),
}
"""A table and a key that, when it has a value, leaves some keys of a table with nothing to do."""


class Study(Section):
    """Every setting of a study, validated and frozen. `load_study` makes one, and docs/study-file.md lists the keys.

    Examples:
        >>> data = {"time": "days", "event": "died", "time_unit": "days", "numeric": ["age"]}
        >>> study = Study(data=data, prediction={"landmarks": [0], "horizons": [365]})
        >>> study.with_settings(model={"kind": "cox"}).model.changes
        False
    """

    name: str = Field(
        "study",
        min_length=1,
        max_length=200,
        description="The study's name, which reports show and hospitals see when they approve it.",
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**63,
        description="The random seed. It decides who is held out, and a network's first weights, batches and dropout.",
    )
    data: DataSettings
    scans: ScanSettings = Field(default_factory=ScanSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    prediction: PredictionSettings
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    privacy: PrivacySettings = Field(default_factory=PrivacySettings)
    federation: FederationSettings = Field(default_factory=FederationSettings)
    simulation: SimulationSettings = Field(default_factory=SimulationSettings)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        splits = {
            "[evaluation] test_fraction": "test_fraction" in self.evaluation.model_fields_set
            and not (self.data.split and self.is_private),
            "[data] split": self.data.split,
            "[evaluation] folds": self.evaluation.folds,
            "[evaluation] leave_site_out": self.evaluation.leave_site_out,
        }
        if len(given := [key for key, value in splits.items() if value]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both say who is held out. Keep one.")
        if self.data.site and self.simulation.makes_sites:
            raise ValueError(
                f"[data] site = '{self.data.site}' and [simulation] sites or partition both say which site a patient "
                'is at. Keep one. If a preset names the column, site = "" in [data] drops it.'
            )
        if self.simulation.partition == "scanner" and not self.simulation.scanner:
            raise ValueError('partition = "scanner" needs a column in [simulation] scanner.')
        if self.evaluation.subgroups:
            _require_usable_subgroups(self)
        if self.is_private:
            _require_private_design(self)
        if not self.data.images and (self.scans.harmonise or self.scans.scanner):
            raise ValueError("[scans] harmonise and scanner are about scans. Set [data] image, or remove them.")
        if self.scans.scanner and self.scans.harmonise is False:
            raise ValueError("[scans] scanner says whose effects to remove, and harmonise is false. Keep one.")
        _require_numeric_splines(self)
        if self.scans.encoder:
            _require_a_use_for_the_encoder(self)
        if self.kind.needs_scans and not self.scan_channels:
            raise ValueError(
                f'[model] kind = "{self.model.kind}" works on scans, and the study has none. '
                'Set [data] image, or use kind = "cox".'
            )
        return self

    @model_serializer(mode="wrap")
    def _without_overridden_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Written out, they would come back as keys that the user set, and be refused."""
        tables: dict[str, Any] = dump(self)
        for (table, key), (other, overridden) in _OVERRIDDEN_BY.items():
            if getattr(getattr(self, table), key):
                for default in overridden - getattr(self, other).model_fields_set:
                    tables.get(other, {}).pop(default, None)
        return tables

    @property
    def kind(self) -> ModelKind:
        """What the study's model is made of."""
        return find_kind(self.model.kind)

    @property
    def smoothness(self) -> float:
        return (
            self.kind.smoothness * bool(self.scan_channels) if self.model.smoothness is None else self.model.smoothness
        )

    @property
    def has_patch_statistics(self) -> bool:
        by_default = not (self.model.preset or self.is_private or self.kind.convolutional)
        wanted = by_default if self.model.patch_statistics is None else self.model.patch_statistics
        return wanted and bool(self.scan_channels) and self.kind.network is not None

    @property
    def is_private(self) -> bool:
        return self.privacy.epsilon is not None

    def l1_ratios(self, of: Literal["linear score", "network"]) -> tuple[float, ...]:
        """The shares of L1 to try on that part of the model: the study's own, or else the defaults."""
        if self.training.l1_ratio is not None:
            return (self.training.l1_ratio,)
        if self.is_private:
            return (0,)  # A threshold on a noisy gradient would select features by their noise.
        if of == "network":
            return (0.5,)
        if not self.scan_channels or self.scans.prepared_as == "morphometry":
            return (0,)
        return (0, 0.9) if self.training.penalizer is None else (0.5,)

    @property
    def scan_channels(self) -> int:
        """The channels of a prepared scan, over all contrasts, and 0 without images."""
        return sum(map(self.scans.channels, range(len(self.data.images))))

    @property
    def harmonises(self) -> bool:
        """Whether scanners' effects are removed. Naming a scanner column asks for that, as `harmonise` does."""
        scans = self.scans
        by_default = scans.prepared_as != "intensity" or bool(scans.scanner)
        wanted = by_default if scans.harmonise is None else scans.harmonise
        return wanted and bool(self.data.images) and not self.is_private

    @property
    def predicts_by_site(self) -> bool:
        """Whether a prediction depends on the patient's site, where the table names it."""
        return self.harmonises or self.model.baseline == "site"

    @property
    def cross_fits(self) -> bool:
        """Whether the model is also fitted without each inner fold, to weigh a network or to calibrate."""
        return self.kind.network is not None or self.model.calibrated

    @property
    def summarises(self) -> bool:
        """Whether the table's inputs are ranked and their histories summarised."""
        by_default = self.kind.summaries and self.kind.network is not None and not self.model.preset
        wanted = by_default if self.model.summaries is None else self.model.summaries
        return wanted and bool(self.data.inputs) and not self.is_private

    def with_scans_found(self, method: Method) -> Self:
        """A copy in which `[scans] method = "auto"` stands for `method`, unless that has been settled."""
        if not (self.data.images and self.scans.is_undecided):
            return self
        return self.model_copy(update={"scans": self.scans.model_copy(update={"found": method})})

    def with_settings(self, **tables: Any) -> Self:
        """A copy with some keys changed.

        Args:
            tables: For each table, the keys to change, as in `training={"strategy": "fedavg"}`. A key outside any
                table takes its value, as in `seed=1`.
        """
        return self.model_validate(self.tables_after(tables))

    def tables_after(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The study with `changes`, not yet validated. A change takes the place of earlier keys that rival it."""
        changes, earlier = dict(changes), dict(self)
        for (table, key), (other, overridden) in _OVERRIDDEN_BY.items():
            if changes.get(table, {}).get(key):
                kept = earlier[other].model_dump(exclude_unset=True, exclude=overridden)
                earlier[other] = type(earlier[other]).model_validate(kept)
        if self.data.site and {"sites", "partition"} & set(changes.get("simulation", {})):
            changes["data"] = {"site": None, **changes.get("data", {})}
        for name, keys in changes.items():
            old = earlier.get(name)
            earlier[name] = old.keys_after(dict(keys)) if isinstance(old, Section) else keys
        return earlier

    def without_paths(self) -> Self:
        """A copy that says nothing of this machine's folders."""
        return self.model_copy(update={"data": self.data.model_copy(update={"path": None, "patients": None})})

    def at_sites(self, names: Iterable[str]) -> Self:
        """A copy that knows its folds, if each site is one."""
        if not self.evaluation.leave_site_out:
            return self
        if len(sites := tuple(sorted(names))) < 2:
            raise UserError("[evaluation] leave_site_out needs two or more sites. Use folds or test_fraction instead.")
        return self.model_copy(update={"federation": self.federation.model_copy(update={"sites": sites})})

    @property
    def folds(self) -> int:
        """How many test sets take turns, before a final model trains on everyone. 0 without cross-validation."""
        return len(self.federation.sites) if self.evaluation.leave_site_out else self.evaluation.folds or 0

    @property
    def held_out_folds(self) -> int:
        """How many test sets the study has."""
        split = (self.data.split or self.evaluation.test_fraction) and not self.evaluation.leave_site_out
        return self.folds or int(bool(split))


def _require_numeric_splines(study: Study) -> None:
    splines = study.model.splines
    if categories := [name for name in splines if name in study.data.categorical]:
        raise ValueError(f"[model] splines names {listed(categories)}, and a category has no spline. Remove it.")
    if unknown := [name for name in splines if name not in study.data.numeric]:
        raise ValueError(f"[model] splines names {listed(unknown)}, which [data] numeric does not list. Add it there.")
    if len(set(splines)) < len(splines):
        raise ValueError("[model] splines names a column twice. Keep one.")
    if splines and not study.model.linear_path:
        raise ValueError("[model] splines are in the linear score, and this model has none. Remove them.")


def _require_usable_subgroups(study: Study) -> None:
    names, categorical = study.evaluation.subgroups, study.data.categorical
    if unknown := [name for name in names if name not in categorical]:
        raise ValueError(
            f"[evaluation] subgroups names {listed(unknown)}, which [data] categorical does not list. Add it there "
            "with its levels, or remove it. To divide by a number, make a column of its ranges."
        )
    if len(set(names)) < len(names):
        raise ValueError("[evaluation] subgroups names a column twice. Keep one.")
    if (levels := sum(len(categorical[name]) + 1 for name in names)) > _MOST_SUBGROUPS:
        raise ValueError(
            f"[evaluation] subgroups makes {levels} groups, counting missing values, and the most is "
            f"{_MOST_SUBGROUPS}. Remove a column, or merge some of its levels."
        )
    if study.is_private:
        raise ValueError(
            "a private study cannot have subgroups: each column would divide the test patients' budget again, and "
            "noise would drown their figures. Remove [evaluation] subgroups, or [privacy] epsilon."
        )


def _require_a_use_for_the_encoder(study: Study) -> None:
    if not study.data.images:
        raise ValueError("[scans] encoder works on scans, and the study has none. Set [data] image, or remove it.")
    if not study.model.linear_path:
        raise ValueError(
            "[scans] encoder feeds the linear score, and this model has linear_path = false. Remove encoder, or choose "
            "a model with a linear score."
        )
    if study.model.kind in BUILT_IN and SCANS not in study.kind.features:
        raise ValueError(f'a {study.model.kind} model does not read [scans] encoder. Remove it, or use kind = "cox".')


def _require_private_design(study: Study) -> None:
    """Raise `ValueError` if a study with `epsilon` has settings or a model that cannot be private."""
    privacy = study.privacy
    if not study.kind.private:
        others = ", ".join(name for name, kind in BUILT_IN.items() if kind.private)
        raise ValueError(
            f"a {study.model.kind} model cannot be private: its features come from exact sums over all patients, not "
            f"from one clipped loss term a patient. Set [model] kind to one of {others}, or remove "
            "[privacy] epsilon."
        )
    if study.scans.harmonise or study.scans.scanner:
        raise ValueError(
            "a private study cannot be harmonised: each patient would move the features of all others at their site, "
            "which no clipping bounds. Remove [scans] harmonise and scanner, or [privacy] epsilon."
        )
    if study.model.baseline == "site":
        raise ValueError(
            "a private study cannot have site baselines: each would come from one site alone, unprotected by the other "
            "sites' noise, and would move the risks of all its patients. Remove [model] baseline, or [privacy] "
            "epsilon."
        )
    if study.evaluation.leave_site_out:
        raise ValueError(
            "a private study cannot leave each site out: its plan is fixed before the sites are known, and one site's "
            "figures would be mostly noise. Use [evaluation] folds, or remove [privacy] epsilon."
        )
    if study.model.summaries:
        raise ValueError(
            "a private study cannot have summaries: ranks come from exact counts. Remove [model] summaries, or "
            "[privacy] epsilon."
        )
    if study.model.calibration == "isotonic":
        raise ValueError("a private study has no validation patients to calibrate on. Remove [model] calibration.")
    if unused := [name for name in privacy.bounds if name not in study.data.numeric]:
        raise ValueError(f"[privacy] bounds names {listed(unused)}, which [data] numeric does not list. Remove it.")
    if privacy.colluding_sites is not None and not study.federation.secure_aggregation:
        raise ValueError(
            "[privacy] colluding_sites needs [federation] secure_aggregation: without masks the coordinator reads each "
            "site's own answer, which holds only a share of the noise. Remove one of the two."
        )
    if sites := len(study.federation.sites):
        try:
            privacy.honest_sites(sites)
        except UserError as error:
            raise ValueError(str(error)) from None
    if privacy.train_network is not None and (study.kind.network is None or not study.model.linear_path):
        raise ValueError("[privacy] train_network is for a model with both a linear score and a network. Remove it.")
