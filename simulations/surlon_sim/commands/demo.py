import math
import shlex
from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Device
from surlon.core.errors import UserError

app = command_app()


@app.command(epilog=examples("surlon demo --out my-demo"))
def demo(
    out: Annotated[Path, typer.Option(help="A new folder for the data, the study and the run.")] = Path("surlon-demo"),
    adnimerge: Annotated[
        bool,
        typer.Option(
            "--adnimerge",
            help="Instead, run the PROMISE-AD model on a made-up table in the format of ADNI's ADNIMERGE.csv.",
        ),
    ] = False,
    heads: Annotated[
        bool, typer.Option("--heads", help="Instead, learn from made-up 3D scans of heads. This takes a few minutes.")
    ] = False,
    device: Device = "auto",
) -> None:
    """Run a whole study on made-up data, with no downloads.

    This makes up four hospitals' patients and scans, trains a model across them, and compares it with pooling all
    records and with each hospital training alone. It leaves a study file that you can edit and run again.
    """
    from surlon.core.terminal import console, print_table, progress_bars
    from surlon_sim import demonstration

    if adnimerge and heads:
        raise UserError("--adnimerge and --heads are two demos. Choose one.")
    if adnimerge or heads:
        (_heads if heads else _worked_example)(out, device)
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


def _heads(out: Path, device: str) -> None:
    from surlon.core.terminal import console, progress_bars
    from surlon_sim.demonstration import heads_demo

    with progress_bars() as watch:
        run, correlation = heads_demo(out, device=device, watch=watch)
    assert run.summary.evaluation is not None
    auc = run.summary.evaluation.mean("auc")
    accuracy = "there are too few for an AUC" if auc is None else f"the AUC is {auc:.2f}"
    agreement = "no measurable correlation" if math.isnan(correlation) else f"a correlation of {correlation:.2f}"
    console().print(
        f"Among held-out patients, {accuracy}, and the risk score has {agreement} with the true one, which the "
        "shrinking of the hippocampi sets. Open:\n"
        f"  {out / 'check' / 'check.html'}    the quality of the scans\n"
        f"  {out / 'run' / 'report.html'}    the model\n"
        f"  {out / 'explanation' / 'explanation.html'}    the patient with the highest risk",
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
