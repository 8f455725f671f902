"""A trained model, with all that a user does with one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self, TypeAlias

import pandas as pd

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.data.cohort.records import Records
from surlon.models.equation import equation_of, has_equation
from surlon.models.files import read_model, write_model
from surlon.models.fitted import FittedModel
from surlon.models.risk_score import RiskScore, Tensors
from surlon.workflows.prediction import Landmark, checked_landmarks, predict, records_to_score

Table: TypeAlias = pd.DataFrame | Records | Path | str


class Model(FittedModel):
    """A trained model: its `study`, its weights and its `baseline`. `load_model` and `simulate` give one.

    Examples:
        >>> model.study.prediction.horizons
        (12.0,)
    """

    @classmethod
    def of(cls, fitted: FittedModel) -> Self:
        return cls(**dict(fitted))

    def predict(
        self,
        table: Table,
        landmark: Landmark | Sequence[float] | None = None,
        horizons: float | Sequence[float] | None = None,
        *,
        patients: Path | str | None = None,
        device: str = "cpu",
    ) -> pd.DataFrame:
        """`surlon.predict` with this model. It takes the same arguments, and returns the same table.

        Examples:
            >>> model.predict(visits, landmark=6).shape
            (120, 10)
        """
        return predict(self, table, landmark, horizons, patients=patients, device=device)

    @property
    def equation(self) -> pd.DataFrame:
        """The rows of equation.csv, for a Cox model on a table. A site's own copy gives its own baseline hazard.

        Examples:
            >>> sorted(set(model.equation["quantity"]))
            ['baseline_hazard', 'centre', 'coefficient', 'constant']
        """
        if not has_equation(self.study):
            raise UserError('Only a model of kind = "cox" on a table, without summaries, has an equation. Use predict.')
        return equation_of(self)

    def to_torch(self) -> RiskScore:
        """The risk score as a `torch.nn.Module`, in evaluation mode. Training it leaves this model as it is.

        Returns:
            A module that maps `to_tensors` to the `risk_score` of `predict`, shaped (patients, landmarks). Its
            `linear` holds the linear score's weights, and its `network` is the trained network, or None.

        Examples:
            >>> module = model.to_torch()
            >>> module(model.to_tensors(visits)).shape
            torch.Size([120, 1])
        """
        return RiskScore(self)

    def to_tensors(
        self,
        table: Table,
        landmark: float | Sequence[float] | None = None,
        *,
        patients: Path | str | None = None,
        device: str = "cpu",
    ) -> Tensors:
        """The input of `to_torch`'s module, prepared as in training and all in memory.

        Args:
            table: The patients' visits. Those without a visit by the first landmark are left out.
            landmark: One or several times within the trained range. By default the study's.
            patients: A second table, with one row a patient.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            The `patients` ids, the linear score's `features` and the network's `batch`.

        Examples:
            >>> model.to_tensors(visits, landmark=6).features.shape
            torch.Size([120, 1, 2])
        """
        if (landmarks := checked_landmarks(self, landmark)) is None:
            raise UserError("to_tensors needs the same landmarks for every patient. Give times in place of 'latest'.")
        starts, records = (
            landmarks + self.study.prediction.visit_window,
            records_to_score(self, table, landmarks, patients),
        )
        if not records.visits_by(starts[0]).any():
            raise UserError(f"No patient has a visit by landmark {landmarks[0]:g}. Check the table's times.")
        return Tensors.of(self, records, starts, resolve_device(device))

    def save(self, folder: Path | str) -> None:
        """Write `model.json` and `model.safetensors` into `folder`, from which `load_model` reads them."""
        write_model(Path(folder), self)


def load_model(source: FittedModel | Path | str) -> Model:
    """Open a trained model. Its files hold no code.

    Args:
        source: The `model` folder of a run, from this release or an earlier one.

    Returns:
        The model.

    Raises:
        UserError: If the folder is damaged, or its kind of model is not installed.

    Examples:
        >>> model.save(folder / "model")
        >>> surlon.load_model(folder / "model").study.model.kind
        'cox'
    """
    return Model.of(read_model(source))
