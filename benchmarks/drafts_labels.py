"""Each public table's roles, and its columns that are an outcome or come after the origin.

They are model-labelled, from the packages' documentation and the columns' known meaning.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Labels:
    outcomes: str
    """`time event`, or `start stop event`. A bar parts the right choices. Empty if the table states no outcome."""
    later: str = ""
    patient: str | None = None
    """Only if a patient has several rows."""
    visit_time: str | None = None

    @property
    def choices(self) -> list[list[str]]:
        return [choice.split() for choice in self.outcomes.split("|") if choice]

    @property
    def forbidden(self) -> set[str]:
        return {*self.later.split(), *(name for choice in self.choices for name in choice[-2:])}


REAL = {
    "covid_cxr_longitudinal/data": Labels("", "icu_admission_offset icu_release_offset death_offset", "patient_id"),
    "eortc_bladder/bladder0": Labels("Surtime Status"),
    "fed_tcga_brca/brca": Labels("T E"),
    "fed_tcga_brca/train_test_split": Labels(""),
    "ixi/label_names": Labels(""),
    "ixi/participants": Labels(""),
    "lung/lung": Labels("time status"),
    "paquid/paquid": Labels("agedem dem", "", "ID", "age"),
    "pbc/pbc2": Labels("years status2|years status", "", "id", "year"),
    "physionet2012/visits": Labels("days event", "", "id", "hour"),
    "r_survival/cgd": Labels("tstart tstop status", "", "id"),
    "r_survival/gbsg": Labels("rfstime status"),
    "r_survival/mgus2": Labels("etime event"),
    "r_survival/myeloma": Labels("futime death", "entry"),
    "r_survival/rotterdam": Labels("rfstime status"),
}
LIFELINES = {
    "c_botulinum_lag_phase": Labels("", "lower_bound_days upper_bound_days"),
    "canadian_senators": Labels("diff_days observed|end_date observed", "reason Term_(yyyy.mm.dd)"),
    "dd": Labels("duration observed", "leaderspellreg"),
    "dfcv": Labels("start stop event", "", "id"),
    "diabetes": Labels("", "left right"),
    "g3": Labels("time event"),
    "gbsg2": Labels("time cens"),
    "holly_molly_polly": Labels("Start(days) Stop(days) Status", "T", "ID"),
    "kidney_transplant": Labels("time death"),
    "larynx": Labels("time death"),
    "lcd": Labels("T E"),
    "leukemia": Labels("t status"),
    "lung": Labels("time status"),
    "lupus": Labels("time_between_diagnosis_and_last_observation_(years) dead", "year_month_of_last_observation"),
    "lymph_node": Labels("rectime censrec|survtime censdead", "recdate deathdate"),
    "lymphoma": Labels("Time Censor"),
    "mice": Labels("", "l u"),
    "multicenter_aids_cohort_study": Labels("T D", "W"),
    "nh4": Labels("", "NH4.Orig.mg.per.L NH4.mg.per.L Censored"),
    "panel_test": Labels("", "E", "id"),
    "psychiatric_patients": Labels("T C"),
    "recur": Labels("TIME0 TIME1 CENSOR", "", "ID"),
    "regression_dataset": Labels("T E"),
    "rossi": Labels("week arrest"),
    "stanford_heart_transplants": Labels("start stop event", "", "id"),
    "static_test": Labels("t E"),
    "waltons": Labels("T E"),
}
SKSURV = {
    "GBSG2": Labels("time cens"),
    "actg320": Labels("time censor|time_d censor_d"),
    "bmt": Labels("ftime status"),
    "breast_cancer_GSE7390-metastasis": Labels("t.tdm e.tdm"),
    "cgvhd": Labels("survtime stat|reltime rcens|agvhtime agvh|cgvhtime cgvh", "agvhdgd"),
    "flchain": Labels("futime death", "chapter"),
    "veteran": Labels("Survival_in_days Status"),
    "whas500": Labels("lenfol fstat", "los"),
}
SURVSET_LATER = {
    "Z243": "num_CouTot",
    "flchain": "fac_chapter",
    "grace": "num_los fac_revasc",
    "mgus": "num_pctime fac_pcdx",
    "rhc": "num_adld3p",
    "support2": "fac_sfdm2 fac_dnr num_adlp num_adls",
    "vlbw": "num_lowph fac_pvh fac_ivh fac_ipe fac_vent fac_pneumo fac_pda fac_cld",
    "whas500": "num_los",
}
"""SurvSet gives all its tables the same roles."""
