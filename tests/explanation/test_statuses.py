from explanation.small import small_study
from surlon.explanation.statuses import in_sentences
from surlon.workflows.prediction import PAST_FOLLOW_UP


def test_each_status_becomes_a_sentence():
    statuses = ["ok", *["imputed: a; b, scan; out of range: age; stale: last visit, scan"] * 2, PAST_FOLLOW_UP]
    imputed, unusual, stale, unscored = in_sentences(statuses, small_study())
    assert imputed.startswith("These inputs were never recorded") and imputed.endswith(": a; b, scan.")
    assert unusual.endswith("mistake: age.")
    assert stale.startswith("The patient's last visit was over 12 months before")
    assert unscored.startswith("No risk is given further ahead")
