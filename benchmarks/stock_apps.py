"""A stock Flower app for the paper's simulation: Flower's FedAvg over a `StockModel` for each landmark.

The model is given surlon's smoothness prior and a linear path, without which it does not learn this study at all.
"""

import json
from pathlib import Path
from time import monotonic

import torch
from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from torch import Tensor, nn

from benchmarks.stock import StockBatch, StockModel, local_epoch
from surlon.features.patches import Patching
from surlon.study.schema import Study

# The best of seven pairs of epochs and rate, on a cohort that the race does not use.
LOCAL_EPOCHS, RATE, SMOOTHNESS = 10, 0.01, 16


class StockModelWithLinearPath(StockModel):
    def __init__(self, study: Study) -> None:
        super().__init__(study)
        patching = Patching.of(study)
        self.pixels = patching.pixels
        self.smooth = patching.from_cosines(torch.diag(1 / (1 + SMOOTHNESS * patching.squared_frequency()))).T
        self.linear = nn.Parameter(torch.zeros(patching.patches))
        nn.init.zeros_(self.get_parameter("head.2.weight"))

    def forward(self, batch: StockBatch) -> Tensor:
        cosines = (batch.patches.unflatten(2, (-1, self.pixels)) @ self.smooth).flatten(2)
        latest = batch.present.sum(1).cumsum(0) - 1
        return super().forward(batch._replace(patches=cosines)) + cosines[latest, :, 0] @ self.linear


def _study(root: Path) -> Study:
    return Study.model_validate_json((root / "study.json").read_text())


def train(message: Message, context: Context) -> Message:
    root = Path(str(context.run_config["root"]))
    model, received = StockModelWithLinearPath(_study(root)), message.content.array_records["arrays"]
    arrays: dict[str, Array] = {}
    for landmark, batches in enumerate(torch.load(root / f"site-{context.node_config['site']}.pt")):
        epochs = [StockBatch(*batch) for batch in batches] * LOCAL_EPOCHS
        reply = local_epoch(model, of_landmark(received, landmark), epochs, RATE)
        arrays |= {f"{landmark}/{name}": array for name, array in reply.array_records["arrays"].items()}
    return Message(RecordDict({"arrays": ArrayRecord(arrays), "metrics": reply["metrics"]}), reply_to=message)


def of_landmark(arrays: ArrayRecord, landmark: int) -> ArrayRecord:
    prefix = f"{landmark}/"
    return ArrayRecord({name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)})


def coordinate(grid: Grid, context: Context) -> None:
    """Rounds until the time is up. Each round's weights are kept, with the time at which it ended."""
    root, sites = Path(str(context.run_config["root"])), int(context.run_config["sites"])
    study = _study(root)
    first = StockModelWithLinearPath(study).state_dict()
    arrays = ArrayRecord({f"{n}/{name}": first[name] for n in range(len(study.prediction.landmarks)) for name in first})
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites)
    began, ends = monotonic(), [0.0]
    while ends[-1] < float(context.run_config["seconds"]):
        arrays = strategy.start(grid, arrays, num_rounds=1).arrays
        torch.save(arrays.to_torch_state_dict(), root / f"round-{len(ends)}.pt")
        ends.append(monotonic() - began)
    Path(str(context.run_config["result"])).write_text(json.dumps(ends[1:]))
