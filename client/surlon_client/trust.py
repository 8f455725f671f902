"""A study without ε is safe only from a coordinator that runs surlon unchanged. The operator must vouch for that."""

from contextlib import closing

from surlon.core.errors import UserError
from surlon.study.schema import Study
from surlon_client.folder import SiteFolder
from surlon_client.ledger import Ledger
from surlon_client.settings import SiteSettings
from surlon_client.store import Store

_REMEDY = "Have the coordinator set [privacy] epsilon"


def what_trust_means(study: Study) -> str:
    return (
        "No noise is added. A coordinator that runs surlon unchanged gets a limited number of sums of inputs, over "
        f"at least {study.privacy.min_cell} patients each. Its counts can show a single event, and differences between "
        "sums can show a rare value. One that alters its software can work out single patients' records, and only "
        "[privacy] epsilon prevents that."
    )


def require_trust(folder: SiteFolder, settings: SiteSettings, study: Study, data_set: str, *, given: bool) -> None:
    """Raises `UserError` unless this study, which has no ε, may be approved on `data_set`. No patient is read."""
    if objection := settings.policy.objection_to_no_noise(study):
        raise UserError(
            f"{folder.settings_file}, policy: {objection} {_REMEDY}: --trust-coordinator does not override it."
        )
    if not given:
        raise UserError(
            f"The study sets no [privacy] epsilon, so nothing was approved. {what_trust_means(study)}\n"
            f"{_REMEDY}. Or, if you trust it to run surlon unchanged, add --trust-coordinator "
            "(in Python, trust_coordinator=True)."
        )
    require_uncharged(folder, settings, data_set)


def require_uncharged(folder: SiteFolder, settings: SiteSettings, data_set: str, data: str | None = None) -> None:
    """A charge counts unless its study is known to have used another file, and other records than the hash `data`."""
    with closing(Ledger(folder.ledger)) as ledger:
        ledger.require_settled()
        if not (charges := ledger.charges()):
            return
    with closing(Store(folder.database)) as store:
        approvals = store.approvals(ended_too=True)
    path = settings.data[data_set].path.resolve()
    others = {name for name, each in settings.data.items() if each.path.resolve() != path}
    for charge in charges:
        used = [approval for approval in approvals if approval.study == charge.study]
        if not used or any(each.data_set not in others or each.path == str(path) or each.data == data for each in used):
            raise UserError(
                f"The data set {data_set!r} has been charged for the private study {charge.name!r} "
                f"({charge.study[:12]}). Sums without noise would undo that guarantee, even with --trust-coordinator. "
                f"{_REMEDY}."
            )
