"""With whom a site approves a study."""

from contextlib import closing

from surlon.core.errors import UserError
from surlon.protocol.roster import Member
from surlon.service.database import databases_in
from surlon.study.hashing import study_hash
from surlon.study.schema import Study
from surlon_client.folder import SiteFolder
from surlon_client.ledger import Ledger
from surlon_client.store import Store


def roster_for(folder: SiteFolder, study: Study) -> tuple[Member, ...]:
    """The sites that the study names, or else all. A private study that has begun keeps its sites, or loses some.

    Each of its steps is answered once. With a further site the totals would change, and with them every later
    question, so the study could never finish and its budget would be lost. An open run also keeps the keys with
    which it began.
    """
    federation, named, hashed = folder.federation(), study.federation.sites, study_hash(study)
    with databases_in(folder.state), closing(Ledger(folder.ledger)) as ledger, closing(Store(folder.database)) as store:
        earlier = [approval for approval in store.approvals(ended_too=True) if approval.study == hashed]
        is_charged = bool(earlier) and any(charge.study == hashed for charge in ledger.charges())
        is_running = bool(earlier) and any(run.study == hashed and not run.closed for run in store.runs())
    if is_charged and not named:
        named = tuple(site.name for site in federation.sites if site.name in earlier[-1].sites)
    if is_charged and not any(set(named) <= set(approval.sites) for approval in earlier):
        raise UserError(
            f"[federation] sites: this private study has begun with {', '.join(earlier[-1].sites)}, and no site can be "
            "added to it. Name those sites to finish it. Under a new name it is a new study, which is charged again."
        )
    roster = federation.roster(named)
    if is_charged or is_running:
        last = earlier[-1]
        if last.sites == tuple(site.name for site in roster) and all(map(federation.vouches_for, last.roster)):
            return last.roster
    return roster
