"""External validation: a trained model on patients that it has never seen, at one site or across several."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from surlon.api.model import Model
from surlon.core.bundle import Bundle
from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.core.files import require_unused
from surlon.core.settings import read_toml, validate
from surlon.core.spelling import listed
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read
from surlon.data.cohort.roles import EVERYONE
from surlon.data.tables.findings import Findings
from surlon.estimation.characteristics import describe
from surlon.estimation.cohort_flow import cohort_flow
from surlon.estimation.evaluation import evaluate_held_out, exact_workspace
from surlon.estimation.recalibration import at_new_level
from surlon.estimation.validation import require_same_inputs
from surlon.features.question import Ask
from surlon.features.workspace import Workspace
from surlon.models.files import read_model
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.reports.content import RunSummary, Section
from surlon.reports.equation import equation_sections
from surlon.reports.folder import write_results
from surlon.reports.metric_tables import metric_table
from surlon.reports.table1 import table1_of, table1_section
from surlon.study.local import LocalColumns
from surlon.study.schema import Study
from surlon.survival.metrics.results import Evaluation

_EXACT = "These figures rest on groups of any size, without noise. Check the page before it leaves the site."
_TESTED_ON = (
    "The model was applied as it is to every patient in this data. "
    "If any of them were used to train it, the figures flatter it."
)


class Validation(Bundle):
    summary: RunSummary
    recalibrated: Model | None
    """The same scores with the level of risk of these patients, if that was asked for."""
    reading_notes: tuple[str, ...] = ()
    """How the table was read. They name patients, so no saved file holds them."""

    @property
    def metrics(self) -> pd.DataFrame:
        """The rows of metrics.csv, for the model as it was given."""
        return self.summary.metrics

    @property
    def table1(self) -> pd.DataFrame:
        """The rows of table1.csv."""
        return table1_of(self.summary)

    def save(self, folder: Path | str) -> None:
        """Write report.html, its tables and figures and, after recalibration, model/ into `folder`."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if self.recalibrated is not None:
            self.recalibrated.save(folder / "model")
        write_results(folder, self.summary)


def evaluate(
    model: FittedModel | Path | str,
    table: pd.DataFrame | Path | str,
    out: Path | str | None = None,
    *,
    patients: Path | str | None = None,
    local: LocalColumns | Path | str | None = None,
    recalibrate: bool = False,
    device: str = "cpu",
    watch: Watcher = unwatched,
) -> Validation:
    """Test a trained model on patients that it has never seen.

    Args:
        model: A model, or its folder.
        table: The patients' visits. It needs outcomes, but no split column. A harmonised model reads its site
            and scanner columns, if it has them.
        out: A new folder in which to save the results.
        patients: A second table, with one row a patient.
        local: How the table's names, codes and units differ from the study's, or the TOML file that says so.
        recalibrate: Also give the model the level of risk of these patients.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        watch: Told how far the work has come.

    Returns:
        The `metrics`, and the `recalibrated` model if one was asked for.

    Examples:
        >>> metrics = surlon.evaluate(model, visits).metrics
        >>> bool(metrics.query("metric == 'harrell_c'")["value"].gt(0.5).all())
        True
    """
    model, device = read_model(model), resolve_device(device)
    if out is not None:
        require_unused(Path(out))
    second = None if patients is None else Path(patients)
    # The training patients' own second table is never joined: a new patient may happen to share an id with one.
    changes = {"path": None, "split": None, "patients": second} | (
        {} if model.study.predicts_by_site else {"site": None}
    )
    study = model.study.with_settings(data=changes)
    records = read(study, table, Findings(), local=_differences(local, second), trains=False, watch=watch).checked()
    name = "data frame" if isinstance(table, pd.DataFrame) else Path(table).name
    site = exact_workspace(study, records, device)
    if not site.at_risk.any():
        raise UserError(
            f"{name}: nobody has a visit by a landmark and follow-up beyond it. "
            f"Check that its times are in {study.data.time_unit}, from the same origin as the study's."
        )
    watch("Evaluating", 0, 1)
    found = validate_model(
        site.ask, site.study, model, [name], recalibrate=recalibrate, notes=(_EXACT,), at_hand=[site]
    )
    if out is not None:
        found.save(out)
    return found.replace(reading_notes=records.notes)


def _differences(local: LocalColumns | Path | str | None, patients: Path | None) -> LocalColumns | None:
    if isinstance(local, Path | str):
        file = Path(local)
        local = validate(LocalColumns, read_toml(file), file)
        patients = patients or (local.patients and file.parent / local.patients.expanduser())
    return local.model_copy(update={"patients": patients}) if local and patients else local


def validate_model(
    ask: Ask,
    study: Study,
    model: FittedModel,
    sites: Sequence[str],
    *,
    recalibrate: bool,
    notes: Sequence[str] = (),
    at_hand: Sequence[Workspace] = (),
) -> Validation:
    """`model` on all the patients of `sites`, which `ask` reaches and which read their data by `study`.

    A recalibrated model keeps the effects of the scanners `at_hand`.
    """
    require_same_inputs(study, model)
    edges = shared_grid(ask, study)
    recalibrated = Model.of(at_new_level(ask, study, model, EVERYONE, edges)) if recalibrate else None
    after = [evaluate_held_out(ask, study, recalibrated, EVERYONE, edges)] if recalibrated else []
    recalibrated = recalibrated and recalibrated.at_sites(at_hand)
    summary = RunSummary(
        study=study.without_paths(),
        sites=tuple(sites),
        flow=cohort_flow(ask, study),
        notes=(*notes, *_unseen_levels(model)),
        evaluation=evaluate_held_out(ask, study, model, EVERYONE, edges),
        tested_on=_TESTED_ON,
        baseline=model.baseline,
        competing_baseline=model.competing and model.competing.baseline,
        extra_sections=(
            table1_section(study, describe(ask, study, [EVERYONE], model.predictor.scaling, edges)),
            *map(_after_recalibration, after),
            *(equation_sections(recalibrated, "Equation after recalibration") if recalibrated else ()),
        ),
    )
    return Validation(summary=summary, recalibrated=recalibrated)


def _unseen_levels(model: FittedModel) -> tuple[str, ...]:
    unseen = [f"{name}={level}" for name, own in (model.levels.unseen if model.levels else {}).items() for level in own]
    return (
        f"No training patient had {listed(unseen)}. These figures score any such patient as if at the reference level, "
        "although `predict` leaves them unscored. [data] include can leave them out.",
    ) * bool(unseen)


def _after_recalibration(evaluation: Evaluation) -> Section:
    return Section(
        title="After recalibration",
        place="performance",
        text=(
            "The model saved beside this page has the same risk scores, with the level of its risks set by these "
            "patients. That does not correct the ranking, or risks that are too extreme or too close together. These "
            "figures come from the patients who set the level, so they flatter it.",
        ),
        tables=(metric_table({"": evaluation}, ("brier", "observed_over_expected", "calibration_error")),),
    )
