"""What keeps a restored site from using a mask twice.

A backup does not know which masks were used after it. So each restore begins a random epoch, which is part of every
mask from then on.
"""

import secrets

from surlon.protocol.messages import Epoch
from surlon.service.documents import Document
from surlon_client.folder import SiteFolder

_FILE = "epoch.json"


class _Stored(Document):
    epoch: Epoch


def begin_epoch(folder: SiteFolder) -> None:
    _Stored(epoch=secrets.token_hex(16)).write(folder.state / _FILE, private=True)


def epoch_of(folder: SiteFolder) -> str | None:
    """None for a site that has never been restored."""
    path = folder.state / _FILE
    return _Stored.read(path).epoch if path.exists() else None
