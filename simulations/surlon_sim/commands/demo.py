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
    adnimerge: Annotated[
        bool, typer.Option("--adnimerge", help="Run PROMISE-AD on made-up people in ADNIMERGE's format instead.")
    ] = False,
    device: Device = "auto",
) -> None:
    """Run a synthetic four-hospital study from end to end, with no downloads."""
    from surlon.core.terminal import console, print_table, progress_bars
    from surlon_sim import demonstration

    if adnimerge:
        _worked_example(out, device)
        return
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
        f"  surlon predict {folder}/run/model {folder}/visits.csv --landmark 12 --horizons 12,24 --out risks.csv\n"
        f"  surlon simulate {folder}/study.toml --out my-run    # after editing the study",
        soft_wrap=True,
    )


def _worked_example(out: Path, device: str) -> None:
    from surlon.core.terminal import console, print_table, progress_bars
    from surlon_sim.worked_example import adnimerge_example

    with progress_bars() as watch:
        figures = adnimerge_example(out, device=device, watch=watch)
    print_table(
        "Held-out people at month 12. They are made up: this says nothing about ADNI.",
        ["Conversion", "Years", "AUC", "True AUC", "AUPRC", "Brier score"],
        [(name, f"{years:g}", *(f"{value:.3f}" for value in values)) for name, years, *values in figures.to_numpy()],
    )
    folder = shlex.quote(str(out))
    console().print(
        f"Open report.html in {out / 'cn-mci'} and {out / 'mci-ad'}. Then try:\n"
        f"  surlon explain {folder}/mci-ad/model {folder}/ADNIMERGE.csv --patient 2 --landmark 24 --out patient-2",
        soft_wrap=True,
    )
