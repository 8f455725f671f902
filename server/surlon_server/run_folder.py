"""The folder that a run leaves."""

from pathlib import Path

from surlon.core.files import require_unused

MODEL = "model"


def claim(out: Path) -> None:
    """Make the folder, or take an empty one."""
    require_unused(out)
    out.mkdir(parents=True, exist_ok=True)
