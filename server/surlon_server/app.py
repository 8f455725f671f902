"""The Flower ServerApp."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from surlon.estimation.checkpoint import Checkpoint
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


def name_nodes(grid: Grid, study: Study) -> dict[str, int]:
    """The node behind each site of a simulated grid, in the roster's order. Real sites are known by their keys."""
    nodes = {str(node): node for node in grid.get_node_ids()}
    greetings = greet_all(Transport(grid, nodes), study)
    named = {greeting.site: nodes[label] for label, greeting in greetings.items()}
    return {site: named[site] for site in next(iter(greetings.values())).sites}
