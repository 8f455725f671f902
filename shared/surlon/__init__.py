"""Federated survival models on repeated scans and clinical histories."""

from typing import TYPE_CHECKING

from surlon.core.lazy import lazy_exports

if TYPE_CHECKING:
    from surlon.core.errors import UserError as UserError
    from surlon.data.cohort.reading import read_records as read_records
    from surlon.data.study_file import load_study as load_study
    from surlon.explanation.explaining import explain as explain
    from surlon.models.fitted import load_model as load_model
    from surlon.study.schema import Study as Study
    from surlon.workflows.check import check as check
    from surlon.workflows.drafting.draft import draft_study as draft_study
    from surlon.workflows.prediction import predict as predict
    from surlon.workflows.validation import evaluate as evaluate

_EXPORTS = {
    "check": "surlon.workflows.check",
    "draft_study": "surlon.workflows.drafting.draft",
    "read_records": "surlon.data.cohort.reading",
    "Study": "surlon.study.schema",
    "UserError": "surlon.core.errors",
    "evaluate": "surlon.workflows.validation",
    "explain": "surlon.explanation.explaining",
    "load_model": "surlon.models.fitted",
    "load_study": "surlon.data.study_file",
    "predict": "surlon.workflows.prediction",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
