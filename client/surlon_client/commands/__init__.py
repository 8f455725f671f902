"""`surlon site …`"""

from surlon.cli import command_app
from surlon_client.commands import backups, consent, membership, offers, service, studies

app = command_app("Take part in studies as a hospital.")
app.add_typer(membership.app)
app.add_typer(offers.app)
app.add_typer(studies.app)
app.add_typer(consent.app)
app.add_typer(service.app)
app.add_typer(backups.app)
