import shlex
from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.commands.options import Device

app = command_app()


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="A new folder for the data, the study and the run.")] = Path("surlon-demo"),
    device: Device = "auto",
) -> None:
    """Run a synthetic four-hospital study from end to end, with no downloads."""
    from surlon.terminal import console, print_table, progress_bars
    from surlon_sim import demonstration

    with progress_bars() as watch:
        comparison = demonstration.demo(out, device=device, watch=watch)
    print_table(
        "Each model on the same held-out patients of all four hospitals",
        ["Training", "Patients", "AUC", "Harrell's C", "Brier score"],
        [(name, count, *(f"{value:.3f}" for value in values)) for name, count, *values in comparison.to_numpy()],
    )
    folder = shlex.quote(str(out))
    console().print(
        f"Open {out / 'run' / 'report.html'}. Then try:\n"
        f"  surlon predict {folder}/run/model {folder}/visits.csv --landmark 12 --horizons 12,24 --out predictions.csv\n"
        f"  surlon simulate {folder}/study.toml --out my-run    # after editing the study",
        soft_wrap=True,
    )
