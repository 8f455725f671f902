"""`surlon server …`"""

from surlon.cli import command_app
from surlon_server.commands import backups, membership, service, studies

app = command_app(
    "Coordinate studies between hospitals.\n\n"
    "The first time, run init, enrol and start, in that order. After that, offer sends a study to the hospitals, and "
    "run trains it once they have approved."
)
app.add_typer(membership.app)
app.add_typer(studies.app)
app.add_typer(service.app)
app.add_typer(backups.app)
