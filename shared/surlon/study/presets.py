"""`[data]` settings for ADNI's two merged exports."""

import re
from typing import Any, Literal

from surlon.core.spelling import column_key

Preset = Literal["adnimerge-cn-mci", "adnimerge-mci-ad", "tadpole-cn-mci", "tadpole-mci-ad"]

_TADPOLE_INPUTS = (
    *("AGE", "PTEDUCAT", "APOE4", "CDRSB", "ADAS11", "ADAS13", "MMSE", "RAVLT_immediate", "RAVLT_learning"),
    *("RAVLT_forgetting", "FAQ", "MOCA", "FDG", "AV45", "Ventricles", "Hippocampus", "WholeBrain", "Entorhinal"),
    *("Fusiform", "MidTemp", "ICV"),
)
_ADNIMERGE_INPUTS = (*_TADPOLE_INPUTS, "ABETA", "TAU", "PTAU", "LDELTOTAL", "TRABSCOR", "mPACCdigit")
_OUTCOMES = {
    "cn-mci": {"from": ["CN"], "to": ["MCI", "Dementia"], "other": []},
    "mci-ad": {"from": ["MCI"], "to": ["Dementia"], "other": ["CN"]},
}
_STATES = {"NL": "CN", "MCI": "MCI", "Dementia": "Dementia"}
# TADPOLE writes a change of diagnosis as "MCI to Dementia".
_DIAGNOSES = {"NL": "CN", "AD": "Dementia"} | {
    f"{old} to {new}": _STATES[new] for old in _STATES for new in _STATES if old != new
}
_NEVER_INPUTS = re.compile(r"dx|dxchange|d1|d2|colprot|update_stamp.*|.*_ucsffsl_.*")
_CAN_BE_NEGATIVE = re.compile(r"ravlt_(perc_)?forgetting.*|ravlt_learning.*|mpacc.*")


def preset_settings(preset: str) -> dict[str, Any]:
    export, conversion = preset.split("-", 1)
    return {
        "patient": "RID",
        "site": "SITE",
        "visit_time": "EXAMDATE",
        "origin": "first_visit",
        "time_unit": "months",
        "detection_limits": True,
        "numeric": _TADPOLE_INPUTS if export == "tadpole" else _ADNIMERGE_INPUTS,
        "categorical": {"PTGENDER": ["Female", "Male"]},
        "outcome": {"column": "DX", **_OUTCOMES[conversion]},
        "recode": {"DX": _DIAGNOSES},
    }


def adni_missing_codes(column: str) -> tuple[str, ...]:
    return () if _CAN_BE_NEGATIVE.fullmatch(column_key(column)) else ("-4",)


def knows_the_future(column: str) -> bool:
    """Whether an ADNI column holds a diagnosis, or was worked out from later visits."""
    return bool(_NEVER_INPUTS.fullmatch(column_key(column)))
