"""Federated survival models on repeated scans and clinical histories."""

import os
from typing import TYPE_CHECKING

from surlon.core.lazy import lazy_exports

if TYPE_CHECKING:
    from surlon.api.checking import check as check
    from surlon.api.evaluation import evaluate as evaluate
    from surlon.api.model import Model as Model
    from surlon.api.model import load_model as load_model
    from surlon.core.errors import UserError as UserError
    from surlon.data.cohort.reading import read_records as read_records
    from surlon.data.study_file import load_study as load_study
    from surlon.explanation.explaining import explain as explain
    from surlon.features.batches import Batch as Batch
    from surlon.features.group import Column as Column
    from surlon.features.group import FeatureGroup as FeatureGroup
    from surlon.features.question import Question as Question
    from surlon.features.summaries import summary_width as summary_width
    from surlon.features.table import table_width as table_width
    from surlon.study.kinds import ModelKind as ModelKind
    from surlon.study.kinds import Options as Options
    from surlon.study.schema import Study as Study
    from surlon.workflows.drafting.draft import draft_study as draft_study
    from surlon.workflows.prediction import predict as predict

# Otherwise PyTorch's CUDA build compiles some kernels at their first use, which fails without a C compiler.
# It reads this when it is imported.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
# Its threads would spin a hundred times as long while they wait. On cores that another program also uses, each then
# keeps the others from running.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

_EXPORTS = {
    "Batch": "surlon.features.batches",
    "Column": "surlon.features.group",
    "FeatureGroup": "surlon.features.group",
    "Model": "surlon.api.model",
    "ModelKind": "surlon.study.kinds",
    "Options": "surlon.study.kinds",
    "Question": "surlon.features.question",
    "Study": "surlon.study.schema",
    "UserError": "surlon.core.errors",
    "check": "surlon.api.checking",
    "draft_study": "surlon.workflows.drafting.draft",
    "evaluate": "surlon.api.evaluation",
    "explain": "surlon.explanation.explaining",
    "load_model": "surlon.api.model",
    "load_study": "surlon.data.study_file",
    "predict": "surlon.workflows.prediction",
    "read_records": "surlon.data.cohort.reading",
    "summary_width": "surlon.features.summaries",
    "table_width": "surlon.features.table",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
