"""What a typical patient's scans would show at this patient's visits, as far as the model knows it."""

import numpy as np
from numpy.typing import NDArray

from surlon.explanation.case import Case


def usual_course(case: Case) -> NDArray[np.float32]:
    """(scans, channels, *size) the patient's first scan, changing as the training patients' scans do on average."""
    scans, times = np.broadcast_to(case.scans[0], case.scans.shape), case.history.visit_time[case.scanned]
    for group in case.design.groups:
        scans = group.usual_course(scans, times - times[0])
    return scans


def typical_scans(case: Case) -> NDArray[np.float32]:
    """(scans, channels, *size) the patches' means, given the features that training patients have on average."""
    scaling, times = case.design.scaling, case.history.visit_time[case.scanned]
    scans = np.broadcast_to(scaling.scan_mean, case.scans.shape)
    mean = np.where(scaling.feature_gain > 0, scaling.feature_mean, np.nan)
    for group in case.design.groups:
        scans = group.typical_scans(scans, times, mean[case.design.spans[group.name]])
    return scans
