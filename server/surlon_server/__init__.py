"""The coordinator: asks the sites for sums, and trains and evaluates on them."""

from typing import TYPE_CHECKING

from surlon.core.lazy import lazy_exports
from surlon.protocol.offline import keep_flower_offline

if TYPE_CHECKING:
    from surlon_server.backup import back_up_server as back_up_server
    from surlon_server.backup import restore_server as restore_server
    from surlon_server.deployed import run_deployed as run_deployed
    from surlon_server.enrolment import OwnCertificate as OwnCertificate
    from surlon_server.enrolment import add_root as add_root
    from surlon_server.enrolment import enrol as enrol
    from surlon_server.enrolment import init_server as init_server
    from surlon_server.enrolment import renew as renew
    from surlon_server.enrolment import revoke as revoke
    from surlon_server.offering import offer as offer
    from surlon_server.status import server_status as server_status
    from surlon_server.supervisor import start_server as start_server

keep_flower_offline()

_EXPORTS = {
    "OwnCertificate": "surlon_server.enrolment",
    "add_root": "surlon_server.enrolment",
    "back_up_server": "surlon_server.backup",
    "enrol": "surlon_server.enrolment",
    "init_server": "surlon_server.enrolment",
    "offer": "surlon_server.offering",
    "renew": "surlon_server.enrolment",
    "restore_server": "surlon_server.backup",
    "revoke": "surlon_server.enrolment",
    "run_deployed": "surlon_server.deployed",
    "server_status": "surlon_server.status",
    "start_server": "surlon_server.supervisor",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
