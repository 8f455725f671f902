"""A synthetic study as files, ready for `surlon simulate` or for a trial federation."""

from pathlib import Path

from surlon.core.errors import UserError
from surlon_server.run_folder import claim
from surlon_sim.cohorts.atrophy import atrophy_cohort
from surlon_sim.cohorts.bids import write_bids
from surlon_sim.cohorts.brains import SLICE_SIZE, VOLUME_SIZE
from surlon_sim.cohorts.clinic import study_file
from surlon_sim.cohorts.heads import write_heads
from surlon_sim.cohorts.lesion import lesion_cohort
from surlon_sim.cohorts.texture import texture_cohort

_COHORTS = {"atrophy": atrophy_cohort, "texture": texture_cohort, "lesion": lesion_cohort}
_NAMES = (*_COHORTS, "heads")


def synthesise(name: str, out: Path | str, *, patients: int = 700, seed: int = 0, volume: bool = False) -> Path:
    """Write the `atrophy`, `texture`, `lesion` or `heads` study to the new folder `out`, and return its study file."""
    if name not in _NAMES:
        raise UserError(f"There is no synthetic study '{name}'. Use one of {', '.join(_NAMES)}.")
    folder, size = Path(out), VOLUME_SIZE if volume else SLICE_SIZE
    claim(folder)
    if name == "heads":
        write_heads(folder, patients, seed)
    else:
        write_bids(_COHORTS[name](patients, seed, size=size), folder / "bids")
        (folder / "study.toml").write_text(study_file(name.capitalize(), size), encoding="utf-8")
    return folder / "study.toml"
