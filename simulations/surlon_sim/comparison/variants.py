"""The ways of training that a comparison sets side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self

from surlon.core.errors import UserError
from surlon.core.settings import read_toml, validate
from surlon.data.study_file import load_study
from surlon.study.kinds import kind_names
from surlon.study.schema import Study
from surlon_sim.comparison.forecasters import Fitter
from surlon_sim.comparison.references import LIBRARY_MODELS, fit_reference

_TABLES = ("data", "scans", "model", "training", "privacy", "simulation")
_DATA_KEYS = ("numeric", "categorical", "image", "site")
INPUT_SETS = ("all", "table", "scans", "latest-scan")
_LAST_VALUES = "-last"
REFERENCES = ("pooled", "alone", *LIBRARY_MODELS, *(name + _LAST_VALUES for name in LIBRARY_MODELS))


@dataclass(frozen=True)
class Variant:
    """A name, and how its training differs from the study's.

    Args:
        name: What the results call it.
        settings: Keys to change, by table.
        pooled: Train with every record at one site.
        alone: Train on this site's patients only.
        latest_scan: Show each landmark only the patient's latest scan.
        fit: A function to use in place of surlon's training. It must pickle: a module's function, or a `partial`.

    Examples:
        >>> fedavg = Variant("fedavg", {"training": {"strategy": "fedavg"}})
        >>> fedavg.joined(Variant("cox", {"model": {"kind": "cox"}})).name
        'fedavg, cox'
    """

    name: str
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    pooled: bool = False
    alone: str | None = None
    latest_scan: bool = False
    fit: Fitter | None = None

    def joined(self, other: Self) -> Self:
        """Both sets of changes, under both names."""
        tables = {
            name: {**self.settings.get(name, {}), **other.settings.get(name, {})}
            for name in (*self.settings, *other.settings)
        }
        return replace(
            self,
            name=", ".join(filter(None, (self.name, other.name))),
            settings=tables,
            pooled=self.pooled or other.pooled,
            alone=self.alone or other.alone,
            latest_scan=self.latest_scan or other.latest_scan,
            fit=self.fit or other.fit,
        )

    def applied_to(self, study: Study) -> Study:
        """A variant may drop inputs, but not change who is studied or tested: figures would no longer be paired."""
        source = f"variant '{self.name}'"
        for name, keys in self.settings.items():
            if name not in _TABLES or not isinstance(keys, Mapping):
                raise UserError(f"{source}: '{name}' is not a table that it can change. Use {', '.join(_TABLES)}.")
            if name == "data" and (fixed := set(keys).difference(_DATA_KEYS)):
                raise UserError(f"{source}: [data] {min(fixed)} is the same for all. Use {', '.join(_DATA_KEYS)}.")
        tables, model = study.tables_after(self.settings), self.settings.get("model", {})
        # Settings that were made for one kind or preset would be unfair to another.
        if any(key in model and model[key] != getattr(study.model, key) for key in ("kind", "preset")):
            tables["model"] = {"kind": study.model.kind, **model}
        elif "splines" not in model and "numeric" in (inputs := self.settings.get("data", {})):
            kept = [name for name in study.model.splines if name in inputs["numeric"]]
            tables["model"] = study.model.keys_after({**model, "splines": kept})
        if not self.settings.get("data", {}).get("image", True):
            tables["scans"] = {}
        changed = load_study(validate(Study, tables, source))
        if (self.pooled or self.alone) and changed.privacy.colluding_sites:
            changed = changed.with_settings(privacy={"colluding_sites": 0})  # One site adds the whole noise.
        data, whole = changed.data, study.data
        extra = set(data.numeric).difference(whole.numeric) | {
            name for name, levels in data.categorical.items() if levels != whole.categorical.get(name)
        }
        if extra:
            raise UserError(f"{source}: the study has no input '{min(extra)}' like that. Add it to the study's [data].")
        return changed


def model_variant(name: str) -> Variant:
    """A kind of model, or `paper` for SurLonFormer as published."""
    if name == "paper":
        return Variant(name, {"model": {"kind": "surlonformer", "preset": "paper"}})
    return Variant(_one_of(name, (*kind_names(), "paper"), "--models"), {"model": {"kind": name, "preset": None}})


def input_variant(study: Study, name: str) -> Variant:
    _one_of(name, INPUT_SETS, "--inputs")
    if name == "all":
        return Variant("all inputs")
    if not study.scan_channels or (name == "table" and not study.data.inputs):
        missing = "table inputs" if study.scan_channels else "scans"
        raise UserError(f"--inputs {name}: the study has no {missing} in [data]. Leave '{name}' out.")
    if name == "table":
        return Variant("table only", {"data": {"image": None}})
    if name == "scans":
        return Variant("scans only", {"data": {"numeric": (), "categorical": {}}})
    return Variant("latest scan", latest_scan=True)


def crossed(
    study: Study,
    models: Sequence[str] = (),
    strategies: Sequence[str] = (),
    inputs: Sequence[str] = (),
    partitions: Sequence[str] = (),
) -> list[Variant]:
    """Every combination. An empty list leaves that choice as the study has it."""
    axes = (
        [model_variant(name) for name in models] or [Variant(study.model.preset or study.model.kind)],
        [Variant(name, {"training": {"strategy": name}}) for name in strategies],
        [input_variant(study, name) for name in inputs],
        [Variant(f"split: {name}", {"simulation": {"partition": name}}) for name in partitions],
    )
    variants = []
    for first, *others in product(*filter(None, axes)):
        for other in others:
            first = first.joined(other)
        variants.append(first)
    return variants


def reference_variants(variant: Variant, references: Sequence[str], sites: Sequence[str]) -> list[Variant]:
    """What `variant` would give with no federation: on all records in one place, or at each site alone.

    Then other libraries' models, on all records in one place.
    """
    for name in references:
        _one_of(name, REFERENCES, "--references")
    ways = [Variant("", pooled=True)] * ("pooled" in references)
    ways += [Variant("", alone=site) for site in sites if "alone" in references]
    one_site = variant.joined(Variant("", {"training": {"strategy": "exact"}}))
    own = [replace(one_site.joined(way), name=f"{way.alone} alone" if way.alone else "pooled") for way in ways]
    return own + [_library_variant(name) for name in references if name not in ("pooled", "alone")]


def _library_variant(name: str) -> Variant:
    model = name.removesuffix(_LAST_VALUES)
    inputs: dict[str, dict[str, Any]] = {
        "model": {"kind": "promise", "changes": model == name},
        "data": {"image": None},
    }
    return Variant(name, inputs, fit=partial(fit_reference, model))


def read_variants(path: Path) -> list[Variant]:
    """A TOML file with one table for each variant, which holds the keys to change: `wide.model.width = 64`."""
    variants = []
    for name, tables in read_toml(path).items():
        if not isinstance(tables, dict):
            raise UserError(f"{path}: '{name}' is not a table. Write [{name}], and under it `model.width = 64`.")
        variants.append(Variant(name, tables))
    return variants


def _one_of(name: str, known: Sequence[str], option: str) -> str:
    if name not in known:
        raise UserError(f"{option}: there is no '{name}'. Use {', '.join(known)}.")
    return name
