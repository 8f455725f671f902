"""`surlon site …`"""

from surlon.cli import command_app
from surlon_client.commands import backups, consent, membership, offers, service, studies

app = command_app(
    "Take part in studies as a hospital.\n\n"
    "The first time, run init, join, test and start, in that order. After that, offers lists the studies that the "
    "coordinator proposes, and approve lets one of them run."
)
app.add_typer(membership.app)
app.add_typer(offers.app)
app.add_typer(studies.app)
app.add_typer(consent.app)
app.add_typer(service.app)
app.add_typer(backups.app)
