"""The two apps that `flwr run` loads. Its bundle holds only paths: every process reads the study's files itself."""

from functools import lru_cache, partial
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.core.terminal import progress_bars
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.study_file import load_study
from surlon.features.workspace import Workspace
from surlon.reports.closing import print_summary
from surlon.study.schema import Study
from surlon_client.app import client_app
from surlon_client.gate import Gate
from surlon_server.run import run_study
from surlon_server.run_folder import claim
from surlon_sim.grid import partition_of
from surlon_sim.in_process import coordinate, simulated_gates, simulated_terms
from surlon_sim.partitions import partition
from surlon_sim.scale_out.flower import keep_flwr_run_private, simulated_nodes

keep_flwr_run_private()


def _path(context: Context, key: str) -> Path:
    path = Path(str(context.run_config[key]))
    if not path.is_absolute():
        raise UserError(
            f"--run-config needs {key} as an absolute path, because Flower runs the app in another folder: "
            f"""--run-config "study='$PWD/study.toml' out='$PWD/run'\""""
        )
    return path


def _read(study_file: Path) -> tuple[Study, Records, dict[str, Records]]:
    study = load_study(study_file)
    records = read_records(study)
    return study, records, partition(records, study)


@lru_cache(maxsize=1)
def _gates(study_file: Path, run: int) -> dict[int, Gate]:
    """Of all sites, because Flower gives any site's message to any worker."""
    study, _, sites = _read(study_file)
    return simulated_gates(study, list(sites), sites, str(run), resolve_device("auto"))


def _find_gate(context: Context) -> Gate:
    return _gates(_path(context, "study"), context.run_id)[partition_of(context)]


client = client_app(_find_gate)
server = ServerApp()


@server.main()
def _main(grid: Grid, context: Context) -> None:
    nodes, study_file, out = simulated_nodes(grid), _path(context, "study"), _path(context, "out")
    study, records, sites = _read(study_file)
    if nodes != len(sites):
        raise UserError(
            f"{study_file} has {len(sites)} sites, and Flower simulates {nodes} nodes. "
            f"Add --federation-config num-supernodes={len(sites)}"
        )
    claim(out)
    terms = simulated_terms(study, sites)
    with progress_bars() as watch:
        job = partial(run_study, study, out=out, watch=watch, simulated=[Workspace(study, records)])
        run = coordinate(study, terms, grid, context, job)
    print_summary(run.summary)
