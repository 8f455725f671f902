"""The pooled cohort flow."""

from surlon.data.cohort.flow import STANDS_OUT, CohortFlow
from surlon.features.question import Ask
from surlon.questions.follow_up import CountCohort
from surlon.study.schema import Study


def cohort_flow(ask: Ask, study: Study, noise: float = 0) -> CohortFlow:
    """A reason for leaving patients out is shown only if its count stands out of the `noise`."""
    return CohortFlow.of(study, ask(CountCohort()), noise)


def unexpected_size(study: Study, flow: CohortFlow, noise: float) -> tuple[str, ...]:
    """A note, if a private plan was made for quite another number of patients."""
    expected, found = study.privacy.expected_patients or 0, flow.everyone.mean()
    if not noise or abs(found - expected) < 2 * STANDS_OUT * noise or expected / 2 < found < expected * 2:
        return ()
    return (
        f"The plan was made for {expected:,} patients ([privacy] expected_patients), but the noisy count is "
        f"{found:,.0f}, so the noise and the model's size suit them badly. The privacy guarantee still holds.",
    )
