"""Real cohorts with tied times: our figures against R's, given our predicted risks. `pytest -s` prints the gaps."""

import numpy as np
import pandas as pd
import pytest

import surlon
from benchmarks.known_risk import evaluate_everyone, split
from in_r import in_r
from surlon_sim import simulate

TOLERANCE = 1e-4
MGUS2 = {"patient": "id", "time": "etime", "event": "event", "numeric": ["age", "hgb", "mspike"]}
CODES = {"event_values": ["pcm"], "censored_values": ["censor"], "competing_values": ["death"]}
CGD = {"patient": "id", "visit_time": "tstart", "stop": "tstop", "event": "status", "numeric": ["age", "weight"]}
COHORTS = {
    "mgus2": (MGUS2 | CODES | {"time_unit": "months", "categorical": {"sex": ["F", "M"]}}, [60, 120, 240]),
    "rotterdam": (
        {"patient": "pid", "time": "rfstime", "event": "status", "numeric": ["age", "nodes", "pgr"]},
        [365, 1826],
    ),
    "cgd": (CGD | {"categorical": {"treat": ["placebo", "rIFN-g"]}}, [100, 250]),
    "myeloma": (
        {"patient": "id", "time": "futime", "entry": "entry", "event": "death", "numeric": ["year"]},
        [365, 1826],
    ),
}
IN_R = """
d$state <- factor(d$status, 0:2)
curve <- summary(survfit(Surv(entry, time, state) ~ 1, d, id = seq_len(nrow(d))), times = horizons)
lapply(seq_along(horizons), function(k) {
  h <- horizons[k]
  d$risk <- d[[paste0("risk", k)]]
  d$until <- ifelse(d$status == 2, 1e9, d$time)
  harrell <- concordance(Surv(entry, until, status == 1 & time <= h) ~ risk, d, reverse = TRUE)
  found <- list(observed_risk = c(curve$pstate[k, 2], curve$std.err[k, 2]),
                harrell_c = c(harrell$concordance, sqrt(harrell$var)))
  if (any(d$entry > 0)) return(found)
  score <- Score(list(m = d$risk), Hist(time, status) ~ 1, d, times = h, cause = 1, summary = "ipa")
  brier <- score$Brier$score
  found <- c(found, list(auc = c(score$AUC$score$AUC, score$AUC$score$se), brier = c(brier$Brier[2], brier$se[2]),
                         reference_brier = brier$Brier[1], scaled_brier = brier$IPA[2]))
  if (!any(d$status == 2)) return(found)
  gray <- timepoints(cuminc(d$time, d$status), h)$est
  found$observed_risk[1] <- gray[1]
  c(found, list(observed_competing_risk = c(gray[2], curve$std.err[k, 3])))
})
"""


@pytest.mark.parametrize("name", COHORTS)
def test_real_cohorts(real_data, name):
    (data, horizons), frame = COHORTS[name], pd.read_csv(real_data / "r_survival" / f"{name}.csv")
    settings = {"model": {"kind": "cox"}, "privacy": {"min_cell": 1}, "evaluation": {"test_fraction": 0}}
    prediction = {"landmarks": [0], "horizons": horizons}
    study = surlon.load_study({"data": {"time_unit": "days"} | data, "prediction": prediction} | settings)
    model, records = (
        simulate(study.with_settings(simulation={"sites": 1}), data=frame).model,
        surlon.read_records(study, frame),
    )
    records = records.take(np.flatnonzero(records.at_risk(0)))
    outcome, risks = records.outcome, model.forecast(records, 0).risk(np.array(horizons, float))
    d = pd.DataFrame({"time": outcome.time, "entry": 0 if outcome.entry is None else outcome.entry})
    d["status"] = outcome.event + 2 * (0 if outcome.competing is None else outcome.competing)
    d[[f"risk{k + 1}" for k in range(len(horizons))]] = risks
    code = f"horizons <- c({', '.join(map(str, horizons))})" + IN_R
    expected = in_r(code, ("survival", "cmprsk", "prodlim", "riskRegression"), d=d)

    sites = split(records, np.arange(len(records)) % 3)
    alone, federated = surlon.evaluate(model, frame).summary.evaluation, evaluate_everyone(model, sites)
    default = evaluate_everyone(model.replace(study=study.with_settings(privacy={"min_cell": 10})), sites)
    gaps = []
    for horizon, figures in zip(horizons, expected, strict=True):
        for metric, figure in figures.items():
            value, *error = np.atleast_1d(figure)
            own, summed, coarse = (each.find(metric, 0, horizon) for each in (alone, federated, default))
            off = own.standard_error / error[0] - 1 if error else 0
            gaps.append((metric, own.value - value, summed.value - value, off, coarse.value - value))
    gaps = pd.DataFrame(gaps, columns=["metric", "evaluate", "three sites", "relative error of SE", "min_cell = 10"])
    gaps = gaps.set_index("metric").abs().groupby("metric").max()
    print(f"\n{name}\n{gaps.to_string(float_format='{:.1e}'.format)}")
    assert gaps[["evaluate", "three sites"]].max().max() < TOLERANCE, gaps
    assert gaps["relative error of SE"].max() < 0.03, gaps
