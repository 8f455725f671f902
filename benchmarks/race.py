"""Time to accuracy for three deployed sites: a whole surlon study, then stock Flower for a multiple of that time.

python -m benchmarks.race
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
import typer
from flwr.app import ArrayRecord
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from benchmarks.deployment import running
from benchmarks.deployment_stock import run_stock_app
from benchmarks.stock import stock_batches
from benchmarks.stock_apps import StockModelWithLinearPath, of_landmark
from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.models.files import read_model
from surlon_server.deployed import run_deployed
from surlon_sim.cohorts.paper import paper_cohort, paper_study

_APPS = """\
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from benchmarks import stock_apps

client = ClientApp()
server = ServerApp()
client.train()(stock_apps.train)
server.main()(stock_apps.coordinate)
"""
_BATCH = 32


def main(allowance: float = 4) -> None:
    """Both are scored afterwards on fresh patients, so the stock stack gets its best round for nothing."""
    study = paper_study()
    landmarks = study.prediction.landmarks

    def cohort(records: Records, landmark: float) -> Records:
        return records.take(np.flatnonzero(records.at_risk(landmark)))

    with TemporaryDirectory() as folder:
        root = Path(folder)
        with running(700) as sites:
            began = perf_counter()
            run_deployed(sites.server.path, study, sites.root / "run")
            seconds, model = perf_counter() - began, read_model(sites.root / "run" / "model")
            scaling = model.predictor.scaling
            for number, table in enumerate(sorted(sites.root.glob("data-*/visits.csv"))):
                records = read_records(study, table)
                records = records.take(np.flatnonzero(Selection(role="train").mask(records, study)))
                batches = [stock_batches(study, scaling, cohort(records, at), at, _BATCH) for at in landmarks]
                torch.save([list(map(tuple, own)) for own in batches], root / f"site-{number}.pt")
        (root / "study.json").write_text(study.model_dump_json())
        config = {"root": folder, "seconds": allowance * seconds}
        ends = run_stock_app(root, 3, _APPS, config, timeout=allowance * seconds + 300)
        rounds = [ArrayRecord(torch.load(root / f"round-{n + 1}.pt")) for n in range(len(ends))]

    everyone = paper_cohort(2000, seed=1).records(study)
    fresh = [cohort(everyone, at) for at in landmarks]
    inputs = [list(stock_batches(study, scaling, own, at, 256)) for own, at in zip(fresh, landmarks, strict=True)]

    def mean_auc(score: Callable[[int], NDArray[np.float64]]) -> float:
        found = []
        for index, (time, event) in enumerate(own.outcome for own in fresh):
            scores = score(index)
            for end in landmarks[index] + np.array(study.prediction.horizons):
                known = event | (time > end)
                found.append(roc_auc_score(time[known] <= end, scores[known]))
        return float(np.mean(found))

    @torch.no_grad()
    def stock_auc(arrays: ArrayRecord) -> float:
        def score(index: int) -> NDArray[np.float64]:
            stock = StockModelWithLinearPath(study).eval()
            stock.load_state_dict(of_landmark(arrays, index).to_torch_state_dict())
            return torch.cat([stock(batch) for batch in inputs[index]]).numpy()

        return mean_auc(score)

    own_auc = mean_auc(lambda index: model.forecast(fresh[index], landmarks[index]).score)
    rows = [("surlon, the whole study", f"{seconds:.0f}", f"{own_auc:.3f}")]
    rows += [(f"stock, round {n + 1}", f"{end:.0f}", f"{stock_auc(rounds[n]):.3f}") for n, end in enumerate(ends)]
    print_table("The paper's simulation at three deployed sites", ("", "Seconds", "AUC"), rows)


if __name__ == "__main__":
    typer.run(main)
