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
    question, so the study could never finish and its budget would be lost.
    """
    federation, named = folder.federation(), study.federation.sites
    if not (earlier := _rosters_once_charged(folder, study)):
        return federation.roster(named)
    if not named:
        return federation.roster([site.name for site in federation.sites if site.name in earlier[-1]])
    if not any(set(named) <= set(sites) for sites in earlier):
        raise UserError(
            f"[federation] sites: this private study has begun with {', '.join(earlier[-1])}, and no site can be added "
            "to it. Name those sites to finish it. Under a new name it is a new study, which is charged again."
        )
    return federation.roster(named)


def _rosters_once_charged(folder: SiteFolder, study: Study) -> list[tuple[str, ...]]:
    if not study.is_private:
        return []
    hashed = study_hash(study)
    with databases_in(folder.state), closing(Ledger(folder.ledger)) as ledger, closing(Store(folder.database)) as store:
        if all(charge.study != hashed for charge in ledger.charges()):
            return []
        return [approval.sites for approval in store.approvals(ended_too=True) if approval.study == hashed]
