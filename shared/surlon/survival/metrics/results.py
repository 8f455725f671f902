"""What an evaluation finds. Landmarks are the study's own, and horizons count from the landmark."""

from typing import Literal, Self

from surlon.core.bundle import Bundle

Metric = Literal[
    "auc",
    "mean_auc",
    "auprc",
    "harrell_c",
    "uno_c",
    "antolini_c",
    "brier",
    "reference_brier",
    "integrated_brier",
    "observed_risk",
    "observed_over_expected",
    "calibration_slope",
    "calibration_error",
]
RISK_TIERS = ("Lower risk", "Middle risk", "Higher risk")


class Estimate(Bundle):
    """One figure with its 95% interval. Without a value, `note` says why."""

    landmark: float
    horizon: float | None
    """None for a figure that covers all follow-up, or all horizons."""
    metric: Metric
    value: float | None = None
    lower: float | None = None
    upper: float | None = None
    standard_error: float | None = None
    support: int = 0
    """The number of observations that limits precision, usually the events. It sets the degrees of freedom."""
    patients: int
    events: int
    """Events up to the horizon."""
    note: str = ""

    def noting(self, *remarks: str) -> Self:
        """A copy whose note also holds `remarks`, each once."""
        parts = (part for remark in (self.note, *remarks) for part in remark.split("; ") if part)
        return self.replace(note="; ".join(dict.fromkeys(parts)))


class CalibrationGroup(Bundle):
    """Patients of similar predicted risk: their mean prediction, and their Kaplan-Meier risk by the horizon."""

    landmark: float
    horizon: float
    patients: int
    predicted: float
    observed: float
    standard_error: float
    lower: float
    upper: float


class TierCurve(Bundle):
    """The Kaplan-Meier curve of a third of the patients, by score. It stops where their follow-up does."""

    landmark: float
    tier: int
    """A position in `RISK_TIERS`."""
    patients: int
    elapsed: tuple[float, ...]
    survival: tuple[float, ...]


class Evaluation(Bundle):
    estimates: tuple[Estimate, ...] = ()
    calibration: tuple[CalibrationGroup, ...] = ()
    curves: tuple[TierCurve, ...] = ()

    def find(self, metric: Metric, landmark: float, horizon: float | None = None) -> Estimate | None:
        wanted = metric, landmark, horizon
        return next((row for row in self.estimates if (row.metric, row.landmark, row.horizon) == wanted), None)

    def mean(self, metric: Metric) -> float | None:
        """The mean of `metric` over the landmarks and horizons that have an estimate.

        Rows that cover all follow-up count only for a metric that has no others.
        """
        rows = [row for row in self.estimates if row.metric == metric]
        values = [row.value for row in [row for row in rows if row.horizon] or rows if row.value is not None]
        return sum(values) / len(values) if values else None
