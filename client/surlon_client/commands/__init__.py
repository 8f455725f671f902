"""`surlon site …`"""

from surlon.cli import command_app
from surlon_client.commands import membership, service, studies

app = command_app("Take part in studies as a hospital.")
app.add_typer(membership.app)
app.add_typer(studies.app)
app.add_typer(service.app)
