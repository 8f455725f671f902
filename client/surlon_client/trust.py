"""A study without ε is safe only from a coordinator that runs surlon unchanged. The operator must vouch for that."""

from contextlib import closing

from surlon.core.errors import UserError
from surlon.study.schema import Study
from surlon_client.folder import SiteFolder
from surlon_client.ledger import Charge, Ledger
from surlon_client.settings import SiteSettings
from surlon_client.store import Store


def what_trust_means(study: Study) -> str:
    return (
        "No noise is added. A coordinator that runs surlon unchanged gets only sums over at least "
        f"{study.privacy.min_cell} patients, a limited number of times. One that alters its software can work out "
        "single patients' records, and only [privacy] epsilon prevents that."
    )


def require_trust(folder: SiteFolder, settings: SiteSettings, study: Study, data_set: str, *, given: bool) -> None:
    """Raises `UserError` unless this study, which has no ε, may be approved on `data_set`."""
    remedy = "Have the coordinator set [privacy] epsilon"
    if objection := settings.policy.objection_to_no_noise(study):
        raise UserError(
            f"{folder.settings_file}, policy: {objection} {remedy}: --trust-coordinator does not override it."
        )
    if charge := _charge_on(folder, settings, data_set):
        raise UserError(
            f"The data set {data_set!r} has been charged for the private study {charge.name!r} ({charge.study[:12]}). "
            f"Sums without noise would undo that guarantee, even with --trust-coordinator. {remedy}."
        )
    if not given:
        raise UserError(
            f"The study sets no [privacy] epsilon, so nothing was approved. {what_trust_means(study)}\n"
            f"{remedy}. Or, if you trust it to run surlon unchanged, add --trust-coordinator "
            "(in Python, trust_coordinator=True)."
        )


def _charge_on(folder: SiteFolder, settings: SiteSettings, data_set: str) -> Charge | None:
    """A charge counts unless its study is known to have used another file."""
    with closing(Ledger(folder.ledger)) as ledger:
        if not (charges := ledger.charges()):
            return None
    with closing(Store(folder.database)) as store:
        approvals = store.approvals(ended_too=True)
    path = settings.data[data_set].path.resolve()
    others = {name for name, each in settings.data.items() if each.path.resolve() != path}
    for charge in charges:
        used = {approval.data_set for approval in approvals if approval.study == charge.study}
        if not used or used - others:
            return charge
    return None
