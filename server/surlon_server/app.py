"""The Flower ServerApp."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from surlon.estimation.checkpoint import Checkpoint
from surlon.protocol.messages import Terms
from surlon.study.schema import Study
from surlon_server.federation import Federation, greet_all
from surlon_server.transport import Transport

Job = Callable[[Federation, Checkpoint], object]


def server_app(connect: Callable[[Grid, Context], tuple[Federation, Checkpoint]], job: Job) -> ServerApp:
    """An app that gathers the sites, does `job` with them, and closes the run."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        federation, checkpoint = connect(grid, context)
        job(federation, checkpoint)
        federation.close()

    return app


def gather(grid: Grid, study: Study, terms: Terms) -> Federation:
    """The sites of a simulated grid, which say their own names. Real sites are known by their keys."""
    nodes = {str(node): node for node in grid.get_node_ids()}
    heard = greet_all(Transport(grid, nodes), study, terms)
    node_of = {greeting.site: nodes[label] for label, greeting in heard.items()}
    transport = Transport(grid, {site: node_of[site] for site in next(iter(heard.values())).sites})
    return Federation(study, terms, transport, {greeting.site: greeting for greeting in heard.values()})
