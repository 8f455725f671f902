"""The model folder: `model.json` describes the model, and names each array in `model.safetensors`."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.models.predictor import build_network
from surlon.study.schema import Study

if TYPE_CHECKING:
    from surlon.models.fitted import FittedModel

FORMAT_VERSION = 1
DESCRIPTION, ARRAYS = "model.json", "model.safetensors"


def write_model(folder: Path, model: "FittedModel") -> None:
    arrays: dict[str, NDArray[Any]] = {}

    def name_arrays(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: name_arrays(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, np.ndarray):
            arrays[path] = np.asarray(value, order="C")
            return path
        return value

    parts = model.model_dump(exclude={"study"})
    if (weights := model.predictor.network) is not None:
        network = build_network(model.study, model.predictor.smoothness)
        network.load_vector(weights)
        parts["predictor"]["network"] = {name: value.detach().numpy() for name, value in network.named_parameters()}
    parts = {key: name_arrays(part, key) for key, part in parts.items()}
    blob = safetensors.numpy.save(arrays)
    description = {
        "format_version": FORMAT_VERSION,
        "arrays_sha256": hashlib.sha256(blob).hexdigest(),
        "study": model.study.model_dump(mode="json"),
        **parts,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ARRAYS).write_bytes(blob)
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=1), encoding="utf-8")


def read_model(folder: Path, kind: type["FittedModel"]) -> "FittedModel":
    if not (folder / DESCRIPTION).is_file():
        remedy = f"Use {folder / 'model'}." if (folder / "model").is_dir() else "Give the model folder of a run."
        raise UserError(f"{folder} holds no {DESCRIPTION}. {remedy}")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if (version := description.pop("format_version")) != FORMAT_VERSION:
            raise UserError(f"{folder} has model format {version}, and this surlon reads {FORMAT_VERSION}. Upgrade it.")
        blob = (folder / ARRAYS).read_bytes()
        if description.pop("arrays_sha256") != hashlib.sha256(blob).hexdigest():
            raise ValueError(f"{ARRAYS} is not the file that {DESCRIPTION} describes")
        arrays, predictor = safetensors.numpy.load(blob), description["predictor"]
        if (names := predictor["network"]) is not None:
            network = build_network(Study.model_validate(description["study"]), predictor["smoothness"])
            predictor["network"] = np.concatenate(
                [arrays[names[name]].ravel() for name, _ in network.named_parameters()]
            )
        return kind.model_validate(description, context=arrays)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder} is damaged ({error}). Copy the whole model folder again.") from error
