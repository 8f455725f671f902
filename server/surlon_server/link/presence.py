"""Which sites are connected, read from the SuperLink's database without loading Flower."""

import sqlite3
import time
from contextlib import closing

from surlon.core.files import is_locked
from surlon_server.folder import ServerFolder


def connected_sites(folder: ServerFolder) -> dict[str, bool]:
    """For each enrolled site, whether its lease is running."""
    online = set()
    if is_locked(folder.service_lock) and folder.link_database.exists():
        with closing(sqlite3.connect(folder.link_database, timeout=60)) as database:
            if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'node'").fetchone():
                query = "SELECT public_key FROM node WHERE status = 'online' AND online_until > ?"
                online = {key for (key,) in database.execute(query, (time.time(),))}
    return {site.name: site.node_pem in online for site in folder.federation().sites}
