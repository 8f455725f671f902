from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Device, Horizons, Landmark, ModelFolder, Patients, Table
from surlon.core.errors import UserError

app = command_app()
_MOST_STATUSES = 12


@app.command(
    epilog=examples(
        "surlon predict run/model visits.csv --landmark latest --out risks.csv",
        "surlon predict run/model visits.csv --horizons 12,24 --out risks.csv",
    )
)
def predict(
    model: ModelFolder,
    table: Table,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    landmark: Landmark = None,
    horizons: Horizons = None,
    patients: Patients = None,
    device: Device = "auto",
) -> None:
    """Predict each patient's risk with a trained model.

    A prediction is made at a landmark time, from the visits up to then, for a patient who is still free of the event.
    It gives the probability of the event within a horizon after that time. The table needs the model's inputs, and no
    outcomes.
    """
    from surlon.core.terminal import console, print_table, progress_bars
    from surlon.models.files import read_model
    from surlon.reports.csv_files import write_csv
    from surlon.workflows import prediction

    if out.exists() and not (out.is_file() and out.read_bytes().startswith(",".join(prediction.COLUMNS).encode())):
        raise UserError(f"{out} exists and does not hold predictions. Give --out another name.")
    fitted = read_model(model)
    with progress_bars() as watch:
        rows = prediction.predict(fitted, table, landmark, horizons, patients=patients, device=device, watch=watch)  # type: ignore[arg-type]
    out.parent.mkdir(parents=True, exist_ok=True)
    write_csv(rows, out)
    for note in rows.attrs.pop("notes"):
        typer.echo(f"Note: {note}")
    statuses = rows.drop_duplicates(["patient", "status"])
    common = statuses["status"].isin(statuses["status"].value_counts().index[:_MOST_STATUSES])
    counts = statuses["patient"].groupby(statuses["status"].where(common, "others")).nunique()
    print_table(f"Wrote {len(rows):,} rows to {out}", ["Status", "Patients"], counts.nlargest(len(counts)).items())
    if statuses["status"].isin([prediction.TOO_EARLY, prediction.TOO_LATE]).any():
        console().print(
            f"The model was trained {prediction.trained_range(fitted.study)}. For a last visit outside that, give "
            "--landmark a time within it, or train with wider [prediction] landmarks."
        )
