"""What a typical patient's scans would show at this patient's visits, as far as the model knows it."""

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.explanation.case import Case
from surlon.features.design import view_columns
from surlon.features.patches import Patching


def usual_course(case: Case) -> NDArray[np.float32]:
    """(scans, channels, *size) the patient's first scan, changing as the training patients' scans do on average."""
    scaling, times = case.model.predictor.scaling, case.history.visit_time[case.scanned]
    if scaling.drift is None:
        return np.broadcast_to(case.scans[0], case.scans.shape)
    first = _summaries(case, case.scans[0])
    return _moved(case, case.scans[0], first + np.outer(times - times[0], scaling.drift))


def typical_scans(case: Case) -> NDArray[np.float32]:
    """(scans, channels, *size) the mean scan, with the summaries that the training patients have on average.

    The mean scan itself has not: averaging smooths it, and it belongs to no particular time.
    """
    predictor, patching = case.model.predictor, Patching.of(case.study)
    scaling, times = predictor.scaling, case.history.visit_time[case.scanned]
    if not len(predictor.linear) or scaling.components is not None:
        return np.broadcast_to(scaling.scan_mean, case.scans.shape)
    own = _summaries(case, scaling.scan_mean)
    levels = view_columns(case.study, scaling, "level")
    gain = patching.each_summary(scaling.scan_gain[0], scaling.detail)
    known = gain * scaling.feature_gain[levels] > 0
    mean = np.divide(scaling.feature_mean[levels], gain, out=own, where=known)
    drift = 0 * mean if scaling.drift is None else scaling.drift * known
    return _moved(case, scaling.scan_mean, mean + np.outer(times, drift))


def _summaries(case: Case, scan: NDArray[np.float32]) -> NDArray[np.float64]:
    return Patching.of(case.study).summarise(torch.tensor(scan[None]), case.model.predictor.scaling.detail)[0].numpy()


def _moved(case: Case, scan: NDArray[np.float32], summaries: NDArray[np.float64]) -> NDArray[np.float32]:
    scans, detail = torch.tensor(scan).expand(case.scans.shape), case.model.predictor.scaling.detail
    return Patching.of(case.study).with_summaries(scans, torch.from_numpy(summaries), detail).numpy()
