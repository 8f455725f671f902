"""Federated survival models on repeated scans and clinical histories."""

from typing import TYPE_CHECKING

from surlon.lazy import lazy_exports

if TYPE_CHECKING:
    from surlon.checking.check import check as check
    from surlon.cohort.reading import read_records as read_records
    from surlon.drafting.draft import draft_study as draft_study
    from surlon.errors import UserError as UserError
    from surlon.evaluation.validation import evaluate as evaluate
    from surlon.explanation.explaining import explain as explain
    from surlon.models.fitted import load_model as load_model
    from surlon.prediction import predict as predict
    from surlon.study.loading import load_study as load_study
    from surlon.study.schema import Study as Study

_EXPORTS = {
    "check": "surlon.checking.check",
    "draft_study": "surlon.drafting.draft",
    "read_records": "surlon.cohort.reading",
    "Study": "surlon.study.schema",
    "UserError": "surlon.errors",
    "evaluate": "surlon.evaluation.validation",
    "explain": "surlon.explanation.explaining",
    "load_model": "surlon.models.fitted",
    "load_study": "surlon.study.loading",
    "predict": "surlon.prediction",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
