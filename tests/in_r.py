"""R as the independent reference. A test skips where R or one of its packages is missing."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

_MISSING = 77


def in_r(code, packages=("survival",), **frames):
    """The value of the last expression in `code`, through JSON. Each keyword becomes a data frame of that name."""
    if not shutil.which("Rscript"):
        pytest.skip("needs R")
    lines = [f"if (!suppressMessages(require({name}))) quit(status = {_MISSING})" for name in ("jsonlite", *packages)]
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in frames.items():
            frame.to_csv(Path(folder, f"{name}.csv"), index=False)
            lines.append(f'{name} <- read.csv("{name}.csv", check.names = FALSE, na.strings = "")')
        lines.append(f'write_json({{\n{code}\n}}, "value.json", digits = NA, auto_unbox = TRUE, na = "null")')
        Path(folder, "script.R").write_text("\n".join(lines), encoding="utf-8")
        done = subprocess.run(["Rscript", "script.R"], cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode == _MISSING:
            pytest.skip(f"needs R's jsonlite, {', '.join(packages)}")
        assert done.returncode == 0, done.stderr
        return json.loads(Path(folder, "value.json").read_text(encoding="utf-8"))
