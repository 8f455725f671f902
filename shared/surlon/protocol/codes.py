"""The fixed codes of a reply. A site never sends an error's text, which could name a patient or a file."""

from enum import StrEnum


class Code(StrEnum):
    OK = "ok"
    WITHHELD = "withheld"
    VERSION = "version"
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    NOT_APPROVED = "not_approved"
    ROSTER_CHANGED = "roster_changed"
    POLICY = "policy"
    QUOTA = "quota"
    MASK_USED = "mask_used"
    CLOSED = "closed"
    DATA_CHANGED = "data_changed"
    RESTORED = "restored"
    IMPLAUSIBLE = "implausible"
    BUDGET = "budget"
    NON_FINITE = "non_finite"
    OVERFLOW = "overflow"
    SITE_ERROR = "site_error"


MEANINGS = {
    Code.VERSION: "it has another protocol or other defaults. Install the same release of surlon at both ends.",
    Code.MALFORMED: "the message was malformed, or held a number that is not finite.",
    Code.TOO_LARGE: "the message or its answer is over the size limit. Use a smaller model or a coarser time grid.",
    Code.NOT_APPROVED: "this study is not approved there: it never was, it has been altered since, or approval has "
    "expired or been withdrawn. Send it with `surlon server offer`, and its operator runs `surlon site approve`.",
    Code.ROSTER_CHANGED: "it approved this study with other sites or other keys. A change of either needs a new "
    "approval at every site, after `surlon site join` with the current federation.json.",
    Code.POLICY: "the request is outside its policy. Its operator finds the rule in the site's log.",
    Code.QUOTA: "it has answered as many requests of this kind as the study can need. Its operator can approve the "
    "study again, which starts the count anew.",
    Code.MASK_USED: "it has already used this step's secure-aggregation mask for another request, and never uses one "
    "twice. The same command resumes the run.",
    Code.CLOSED: "it has closed this run. Start a new one with another --out. A study without epsilon can --start-from "
    "the closed one.",
    Code.DATA_CHANGED: "its data have changed since approval. Its operator restores them and the run goes on, "
    "or approves the study again for a new run.",
    Code.RESTORED: "it has been restored from a backup, so secure aggregation needs fresh masks. The same command "
    "resumes the run.",
    Code.IMPLAUSIBLE: "its data are plainly unlike the other sites', as if in another unit or coding. Its operator "
    "finds the column and the remedy with `surlon site status`. If the data are right, the run can then be resumed. "
    "Corrected data need a new approval and a new run.",
    Code.BUDGET: "its privacy budget does not allow this: the study would exceed the site's limit, or has already "
    "spent this part of its budget on another request or with other sites. Its operator finds which in the site's log. "
    "Under a new name a study is charged again, and starts afresh.",
    Code.NON_FINITE: "its answer holds a number that is infinite or NaN.",
    Code.OVERFLOW: "its answer is too large to be summed exactly.",
    Code.SITE_ERROR: "it failed while answering. Its operator finds the reason in the site's log.",
}


class Refusal(Exception):
    """A request that gets only `code` in reply. The detail stays in the site's own log."""

    def __init__(self, code: Code, detail: str = "") -> None:
        super().__init__(detail or MEANINGS[code])
        self.code = code


def require_within_quota(kind: str, asked: int, quota: int) -> None:
    if asked > quota:
        raise Refusal(Code.QUOTA, f"the study's quota of {quota} different {kind} questions is used up")
