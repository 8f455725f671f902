"""The model folder: `model.json` describes the model, and names each array in `model.safetensors`."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.models.fitted import FittedModel
from surlon.models.predictor import build_network
from surlon.study.kinds import MissingKindError, find_kind
from surlon.study.schema import Study

FORMAT_VERSION = 2
DESCRIPTION, ARRAYS = "model.json", "model.safetensors"
_PATCH_STATISTICS = {"pattern": "detail", "drift": "drift"}
"""With their names in format 1."""


def write_model(folder: Path, model: FittedModel) -> None:
    arrays: dict[str, NDArray[Any]] = {}

    def name_arrays(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: name_arrays(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, np.ndarray):
            arrays[path] = np.asarray(value, order="C")
            return path
        return value

    parts = model.model_dump(exclude={"study"})
    for cause, own in ((model, parts), (model.competing, parts.get("competing"))):
        if cause and own and cause.predictor.network is not None:
            members = [member.trainable for member in cause.predictor.loaded_network(model.study).members]
            own["predictor"]["network"] = {
                name: np.stack([member[name].detach().numpy() for member in members]) for name in members[0]
            }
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


def read_model(source: FittedModel | Path | str) -> FittedModel:
    if isinstance(source, FittedModel):
        return source
    if not ((folder := Path(source)) / DESCRIPTION).is_file():
        remedy = f"Use {folder / 'model'}." if (folder / "model").is_dir() else "Give the model folder of a run."
        raise UserError(f"{folder} holds no {DESCRIPTION}. {remedy}")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if (version := description.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{folder} has model format {version}, and this surlon reads {FORMAT_VERSION}. Upgrade it.")
        blob = (folder / ARRAYS).read_bytes()
        if description.pop("arrays_sha256") != hashlib.sha256(blob).hexdigest():
            raise ValueError(f"{ARRAYS} is not the file that {DESCRIPTION} describes")
        if version == 1:
            description = from_version_1(description)
        find_kind(description["study"]["model"]["kind"])
        arrays = safetensors.numpy.load(blob)
        for predictor in (cause["predictor"] for cause in (description, description.get("competing")) if cause):
            if predictor["network"] is not None:
                if version == 1:
                    arrays |= {at: arrays[at][None] for at in predictor["network"].values()}
                predictor["network"] = _weights(folder, Study.model_validate(description["study"]), predictor, arrays)
        return FittedModel.model_validate(description, context=arrays)
    except MissingKindError as error:
        raise UserError(f"{folder}: {error}") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder} is damaged ({error}). Copy the whole model folder again.") from error


def _weights(folder: Path, study: Study, predictor: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> NDArray[Any]:
    """The members' weights as one vector, if the installed network is the one that they were trained in."""
    network = build_network(study, predictor["smoothness"])
    stacks = {name: arrays[at] for name, at in predictor["network"].items()}
    stored = {name: stack[0] for name, stack in stacks.items()}
    stored |= {name: arrays[at] for name, at in predictor.get("constants", {}).items()}
    wanted = network.trainable | network.constants()
    shapes = ({(name, tuple(value.shape)) for name, value in each.items()} for each in (stored, wanted))
    if differing := set.symmetric_difference(*shapes):
        raise UserError(
            f"{folder}: the installed '{study.model.kind}' network differs from the stored one in "
            f"{min(differing)[0]}. Install the release of its package that trained the model."
        )
    return np.hstack([stacks[name].reshape(len(stacks[name]), -1) for name in network.trainable]).ravel()


def from_version_1(value: Any) -> Any:
    """Any JSON of format 1 that holds a scaling or a study, in today's form."""
    if isinstance(value, list):
        return list(map(from_version_1, value))
    if not isinstance(value, dict):
        return value
    value = {key: from_version_1(item) for key, item in value.items()}
    if {"feature_gain", "drift", "detail", "components"} <= value.keys():
        patches = {new: at for new, old in _PATCH_STATISTICS.items() if (at := value.pop(old)) is not None}
        groups = {"patches": patches, "components": value.pop("components")}
        value["groups"] = {name: statistics for name, statistics in groups.items() if statistics}
    if {"data", "model", "prediction"} <= value.keys():
        value["model"] |= {"summaries": False, "patch_statistics": False}
    if {"data", "scans", "prediction"} <= value.keys() and value["data"]["image"]:
        value["scans"] |= {"registration": "single", "found": "intensity"}
    return value
