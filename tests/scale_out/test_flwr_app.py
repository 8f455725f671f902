"""What the ServerApp of `flwr run` refuses. No Ray runs here."""

import pytest
from flwr.clientapp import ClientApp

from surlon.core.errors import UserError
from surlon_sim.grid import InProcessGrid

pytest.importorskip("ray")

from surlon_sim.scale_out import flower_app


def serve(**run_config):
    grid = InProcessGrid(ClientApp(), 2)
    context = grid.server_context()
    context.run_config = {key: str(value) for key, value in run_config.items()}
    flower_app.server(grid, context)


@pytest.fixture
def _two_simulated_nodes(monkeypatch):
    monkeypatch.setattr(flower_app, "simulated_nodes", lambda grid: 2)


def test_a_grid_of_real_nodes_is_refused(study_file, tmp_path):
    with pytest.raises(UserError, match="surlon server run"):
        serve(study=study_file, out=tmp_path)


@pytest.mark.usefixtures("_two_simulated_nodes")
def test_a_relative_path_is_refused(study_file):
    with pytest.raises(UserError, match="needs out as an absolute path"):
        serve(study=study_file, out="run")


@pytest.mark.usefixtures("_two_simulated_nodes")
def test_the_wrong_number_of_nodes_is_refused_before_the_folder_is_made(study_file, tmp_path):
    with pytest.raises(UserError, match="--federation-config num-supernodes=3"):
        serve(study=study_file, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
