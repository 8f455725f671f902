"""The hospital: the gate that every answer passes, and the node that connects outward."""

from typing import TYPE_CHECKING

from surlon.core.lazy import lazy_exports
from surlon.protocol.offline import keep_flower_offline

if TYPE_CHECKING:
    from surlon_client.approval import approve as approve
    from surlon_client.approval import withdraw as withdraw
    from surlon_client.backup import back_up_site as back_up_site
    from surlon_client.diagnosis import diagnose as diagnose
    from surlon_client.exclusion import exclude as exclude
    from surlon_client.folder import init_site as init_site
    from surlon_client.membership import join as join
    from surlon_client.membership import leave as leave
    from surlon_client.membership import renew_keys as renew_keys
    from surlon_client.node import start_site as start_site
    from surlon_client.offers import open_offers as open_offers
    from surlon_client.restore import restore_site as restore_site
    from surlon_client.settling import settle_ledger as settle_ledger
    from surlon_client.status import site_status as site_status

keep_flower_offline()

_EXPORTS = {
    "approve": "surlon_client.approval",
    "back_up_site": "surlon_client.backup",
    "diagnose": "surlon_client.diagnosis",
    "exclude": "surlon_client.exclusion",
    "init_site": "surlon_client.folder",
    "join": "surlon_client.membership",
    "leave": "surlon_client.membership",
    "open_offers": "surlon_client.offers",
    "renew_keys": "surlon_client.membership",
    "restore_site": "surlon_client.restore",
    "settle_ledger": "surlon_client.settling",
    "site_status": "surlon_client.status",
    "start_site": "surlon_client.node",
    "withdraw": "surlon_client.approval",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
