"""Running a comparison: variants × seeds × test sets."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.core.terminal import Watcher, unwatched
from surlon.data.study_file import StudySource, load_study
from surlon.study.schema import Study
from surlon_sim.comparison.cells import Cell, run_cell
from surlon_sim.comparison.paired import Design
from surlon_sim.comparison.results import Comparison
from surlon_sim.comparison.sources import Source, SyntheticSource, TableSource, fingerprints, variant_records
from surlon_sim.comparison.store import open_store
from surlon_sim.comparison.variants import Variant, crossed, reference_variants
from surlon_sim.comparison.workers import CellMap
from surlon_sim.partitions import partition
from surlon_sim.scale_out.engine import IN_PROCESS, Engine, chosen_ray

DEFAULT_FOLDS = 4


def compare(
    study: StudySource,
    variants: Sequence[Variant] = (),
    out: Path | str | None = None,
    *,
    data: pd.DataFrame | Path | str | SyntheticSource | None = None,
    references: Sequence[str] = (),
    seeds: int = 1,
    folds: int | None = None,
    leave_one_site_out: bool = False,
    device: str = "auto",
    engine: Engine = IN_PROCESS,
    map_cells: CellMap = map,
    watch: Watcher = unwatched,
) -> Comparison:
    """Train every variant on a simulated federation, and test them all on the same held-out patients.

    Args:
        study: A study, its TOML file, or a mapping of the same shape.
        variants: What to compare. Differences are from the first. By default, the study as it stands.
        out: A folder that keeps the finished runs, so that the same call again runs only those that are missing.
        data: The visit table, in place of `[data] path`, or a source of synthetic cohorts.
        references: "pooled" and "alone" add the first variant with every record at one site, and at each site alone.
        seeds: How many seeds to run, counting up from the study's.
        folds: How many test sets. By default the study's folds, or else 4.
        leave_one_site_out: Make each site in turn the test set, in place of folds.
        device: "auto", "cpu" or "cuda".
        engine: With "ray", or a `Ray` that names a cluster, the runs go side by side.
        map_cells: Without Ray, the `map` that does the runs, such as a process pool's.
        watch: Called with the stage, the steps done and their total, to show progress.

    Returns:
        The comparison, whose `summary`, `metrics` and `runs` are data frames.

    Examples:
        >>> import numpy as np, pandas as pd
        >>> rng = np.random.default_rng(0)
        >>> age = rng.normal(70, 8, 400)
        >>> months = rng.exponential(30 * np.exp((70 - age) / 8))
        >>> table = pd.DataFrame({"age": age, "months": months.clip(max=60), "died": months < 60})
        >>> study = {
        ...     "data": {"time": "months", "event": "died", "time_unit": "months", "numeric": ["age"]},
        ...     "model": {"kind": "cox"},
        ...     "prediction": {"landmarks": [0], "horizons": [12]},
        ... }
        >>> variants = [Variant("exact"), Variant("fedavg", {"training": {"strategy": "fedavg"}})]
        >>> comparison = compare(study, variants, data=table, folds=2)
        >>> len(comparison.runs)
        4
    """
    given = load_study(study)
    leave_one_site_out |= given.evaluation.leave_site_out and folds is None
    # A comparison makes its own test sets, and has no place for subgroups, whose columns a variant may drop.
    plain = given.with_settings(evaluation={"leave_site_out": False, "subgroups": ()})
    base = _with_folds(plain, folds, leave_one_site_out)
    if ray := chosen_ray(engine):
        from surlon_sim.comparison.on_ray import map_on_ray

        map_cells = partial(map_on_ray, ray)
    else:
        device = resolve_device(device)
    if seeds < 1:
        raise UserError("--seeds is how many seeds to run. Give 1 or more.")
    source: Source = data if isinstance(data, SyntheticSource) else TableSource(data)
    variants = list(variants) or crossed(base)
    studies = [variant.applied_to(base) for variant in variants]
    folder = None if out is None else Path(out)

    with open_store(folder) as store:
        watch("Reading the data", 0, 1)
        sites = list(partition(variant_records(source, base, studies[0]), studies[0]))
        if leave_one_site_out:
            _require_common_sites(sites, studies)
        variants += reference_variants(variants[0], references, sites)
        names = [variant.name for variant in variants]
        if (twice := Counter(names).most_common(1)[0])[1] > 1:
            raise UserError(f"Two variants are called '{twice[0]}'. Rename one, or leave it out.")
        test_sets: Sequence[int | str] = sites if leave_one_site_out else range(base.held_out_folds)
        marks = fingerprints(source, base, [variant.applied_to(base) for variant in variants])
        cells = [
            Cell(base.with_settings(seed=base.seed + seed), source, fingerprint, variant, held_out, device)
            for seed in range(seeds)
            for variant, fingerprint in zip(variants, marks, strict=True)
            for held_out in test_sets
            if variant.alone != held_out
        ]
        by_key = {cell.key: cell for cell in cells}
        results = {key: found for key in by_key if (found := store.find(key))}
        watch("Training and testing", len(results), len(by_key))
        for result in map_cells(run_cell, [cell for key, cell in by_key.items() if key not in results]):
            store.keep(result)
            results[result.key] = result
            watch("Training and testing", len(results), len(by_key))
        if all(result.failure for result in results.values()):
            raise UserError(f"No variant could be trained. {results[cells[0].key].failure}")
        finished = [(cell, results[cell.key]) for cell in cells]
        comparison = Comparison(names, finished, Design(len(test_sets), source.fresh, leave_one_site_out))
        if folder is not None:
            comparison.write(folder)
    return comparison


def _with_folds(study: Study, folds: int | None, leave_one_site_out: bool) -> Study:
    if folds is not None and (leave_one_site_out or study.data.split):
        other = "--leave-one-site-out" if leave_one_site_out else "[data] split"
        raise UserError(f"--folds and {other} both say who is held out. Keep one.")
    if leave_one_site_out:
        # Otherwise a private study would keep part of its budget for folds that are never trained.
        return study.with_settings(data={"split": None}, evaluation={"folds": None, "test_fraction": 0})
    if study.data.split:
        return study
    if folds is not None and not 2 <= folds <= 20:
        raise UserError(f"--folds is {folds}. Give a number from 2 to 20.")
    return study.with_settings(evaluation={"folds": folds or study.evaluation.folds or DEFAULT_FOLDS})


def _require_common_sites(sites: Sequence[str], studies: Sequence[Study]) -> None:
    if len(sites) < 2:
        raise UserError("--leave-one-site-out needs two or more sites. Check [data] site or [simulation] sites.")
    if len({(study.data.site, study.simulation) for study in studies}) > 1:
        raise UserError("--leave-one-site-out pairs the variants by site, so they need one partition. Give only one.")
