"""Which of a BIDS session's scans is read. The choice never depends on another session."""

from collections.abc import Sequence
from pathlib import Path

from surlon.core.spelling import listed
from surlon.data.tables.findings import Findings


def suffix_of(path: str) -> str:
    return _stem(path).rpartition("_")[2]


def scans_named(name: str, folder: Path, files: Sequence[Sequence[str]], findings: Findings) -> list[str | None]:
    """Each session's scan. `name` is a suffix, after any entities; of `acq-fast_T1w|T1w`, the first it has."""
    choices = [(suffix_of(choice.strip()).lower(), _entities(choice.strip())) for choice in name.split("|")]
    chosen: list[str | None] = []
    several, passed_over = [], []
    for paths in files:
        alike = next(filter(None, (_fitting(paths, *choice) for choice in choices)), [])
        chosen.append(min(alike, key=_preference) if len(alike) > 1 else next(iter(alike), None))
        if len(alike) > 1:
            several.append((min(alike, key=_preference), alike))
        elif not alike:
            passed_over += _fitting(paths, choices[-1][0], {})[:1]
    if several:
        first, alike = several[0]
        other = next(path for path in alike if path != first)
        own = [part for part in _stem(other).split("_") if not part.startswith(("sub-", "ses-"))]
        findings.note(
            f"{(folder / first).parent} has several {name} scans, of which {listed([Path(first).name])} is read. In "
            f"such sessions ({len(several):,}) the plainest name is taken, then the last run. To prefer another, write "
            f'[data] image = "{"_".join(own)}|{name}": a session without the first keeps its scan.'
        )
    if passed_over and any(chosen):
        findings.note(
            f"{folder / passed_over[0]} is not read, because it is no {name} scan. Such sessions "
            f"({len(passed_over):,}) are visits without a scan. To read theirs too, write [data] image = "
            f'"{name}|{suffix_of(passed_over[0])}".'
        )
    return chosen


def named_exactly(name: str, files: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each session's scans that have every part of `name`, even its run."""
    parts = set(name.lower().split("_"))
    return [[path for path in paths if parts <= set(_stem(path).lower().split("_"))] for paths in files]


def _stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".nii")[0]


def _entities(path: str) -> dict[str, str]:
    pairs = (part.partition("-") for part in _stem(path).lower().split("_")[:-1])
    return {key: str(int(value)) if value.isdecimal() else value for key, _, value in pairs}


def _fitting(paths: Sequence[str], suffix: str, wanted: dict[str, str]) -> list[str]:
    named = {path: _entities(path) for path in paths if suffix_of(path).lower() == suffix}
    # A session that was scanned once has no run in its names, so a run is a preference and never a condition.
    needed = {pair for pair in wanted.items() if pair[0] != "run"}
    alike = [path for path, entities in named.items() if needed <= entities.items()]
    alike = [path for path in alike if "run" in wanted and named[path].get("run") == wanted["run"]] or alike
    # Clinica writes each scan twice, cropped and not.
    return [path for path in alike if named[path].get("desc") == "crop"] or alike


def _preference(path: str) -> tuple[object, ...]:
    """The lowest is read. A scan is mostly repeated because the one before it failed, so the last run comes first."""
    entities = _entities(path)
    run = entities.pop("run", "")
    derived = entities.get("part", "mag") != "mag" or "ce" in entities
    names = sorted((key, value.zfill(6) if value.isdecimal() else value) for key, value in entities.items())
    return derived, len(entities), names, -int(run) if run.isdecimal() else 0, path
