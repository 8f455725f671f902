"""A prediction's `status`, in sentences."""

import re
from collections.abc import Iterable

from surlon.study.schema import Study
from surlon.workflows.prediction import PAST_FOLLOW_UP

_SENTENCES = {
    "left out": "A scan failed and was left out. The notes say why.",
    "imputed": "These inputs were never recorded for this patient, so the training patients' average stands in: {}.",
    "not harmonised": "The model does not know this {}, so its effect on the scans was not removed.",
    "out of range": "These values are far outside what the model was trained on, so check for a mistake: {}.",
    "rare level": "Too few training patients had this for its effect to be known: {}.",
    "stale": "The patient's {} was over {age} before this prediction, so the inputs may be out of date.",
    "unscored": "No risk is given: {}.",
}
_PART = re.compile(rf"({'|'.join(_SENTENCES)}): (.*?)(?=; (?:{'|'.join(_SENTENCES)}): |\Z)", re.DOTALL)


def in_sentences(statuses: Iterable[str], study: Study) -> list[str]:
    """Each caution once. "ok" has none."""
    age, sentences = study.data.duration(study.prediction.horizons[0]), []
    for status in dict.fromkeys(statuses):
        if status == PAST_FOLLOW_UP:
            sentences.append("No risk is given further ahead than the training patients were followed.")
        else:
            for kind, names in _PART.findall(status):
                # If the last visit is old, so is the last scan.
                what = ("last scan" if names == "scan" else "last visit") if kind == "stale" else names
                sentences.append(_SENTENCES[kind].format(what, age=age))
    return sentences
