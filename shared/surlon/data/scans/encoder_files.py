"""A pretrained encoder's files: where they lie, whether they are safe to load, and their hash."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from surlon.core.errors import UserError
from surlon.core.files import stamp
from surlon.study.scans import ScanSettings

VARIABLE = "SURLON_ENCODER"
_CONFIG, _PREPROCESSING = "config.json", "preprocessor_config.json"
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_BRINGS_CODE = ("auto_map", "custom_pipelines", "quantization_config", "kernel_config", "use_kernels")
_BRINGS_A_MODEL = ("backbone", "backbone_config", "use_timm_backbone", "use_pretrained_backbone")
_BUILT_IN_IMPLEMENTATIONS = (None, "eager", "sdpa")
_OTHER = "Choose an image model that the transformers library has built in, such as facebook/dinov2-small."
_COPY = f"copy its folder to this machine, and set {VARIABLE} to that folder."


@dataclass(frozen=True)
class EncoderFiles:
    """All that the features depend on. No other file of the folder is ever opened."""

    folder: Path
    weights: tuple[Path, ...]
    sha256: str

    @property
    def config(self) -> dict[str, Any]:
        return _checked_config(self.folder)

    @property
    def preprocessing(self) -> dict[str, Any]:
        return _json(path) if (path := self.folder / _PREPROCESSING).exists() else {}


def location(name: str, relative_to: Path) -> str:
    """An absolute folder, or else the name on the hub."""
    if chosen := os.environ.get(VARIABLE):
        if not (folder := Path(chosen).expanduser()).is_dir():
            raise UserError(f"{VARIABLE} names {folder}, which is not a folder. Correct it, or unset it.")
        return str(folder.resolve())
    folder = relative_to / Path(name).expanduser()
    return name if _HUB_NAME.fullmatch(name) and not folder.is_dir() else str(folder.resolve())


def encoder_files(settings: ScanSettings, *, download: bool = False) -> EncoderFiles:
    """Those of the study's encoder. Raises `UserError` if they are missing, unsafe, or have another hash."""
    assert settings.encoder
    if not (find_spec("transformers") and find_spec("huggingface_hub")):
        raise UserError("[scans] encoder needs the transformers library. Run: pip install 'surlon[encoder]'")
    place = location(settings.encoder, Path())
    folder = Path(place) if Path(place).is_absolute() else _from_hub(place, download=download)
    if not folder.is_dir():
        raise UserError(f"[scans] encoder: {folder} is not a folder. Correct the path, or {_COPY}")
    _checked_config(folder)
    if not (weights := _weights(folder)):
        raise UserError(
            f"{folder} has no {_WEIGHTS[0]}. Pickled weights (.bin, .pt) are never loaded, because they can run code. "
            "Get the model as safetensors, or convert it where you trust it, with `save_pretrained`."
        )
    paths = [path for path in (folder / _CONFIG, folder / _PREPROCESSING, *weights) if path.exists()]
    listing = "".join(f"{_file_hash(path, stamp(path))}  {path.name}\n" for path in paths)
    found = hashlib.sha256(listing.encode()).hexdigest()
    if settings.encoder_sha256 not in (None, found):
        raise UserError(
            f"{weights[0]} and the settings beside it are not the study's encoder: their hash is {found}, and "
            f"[scans] encoder_sha256 is {settings.encoder_sha256}. Restore the files that the study was made with, or "
            f"set {VARIABLE} to a folder that has them. Other weights make another study: remove encoder_sha256, "
            "and approve and train again."
        )
    return EncoderFiles(folder, weights, found)


def _weights(folder: Path) -> tuple[Path, ...]:
    return next((found for pattern in _WEIGHTS if (found := tuple(sorted(folder.glob(pattern))))), ())


@lru_cache(maxsize=64)
def _file_hash(path: Path, _stamp: tuple[int, ...]) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} cannot be opened: {error.strerror}. Copy the encoder's folder again.") from error


def _from_hub(name: str, *, download: bool) -> Path:
    from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        cached = try_to_load_from_cache(name, _CONFIG)
        # Whoever loaded the model alone has left it in the cache without its preprocessing.
        knows_preprocessing = try_to_load_from_cache(name, _PREPROCESSING) is not None
        if isinstance(cached, str) and _is_complete(Path(cached).parent) and (knows_preprocessing or not download):
            return Path(cached).parent
        if download:
            # The settings come first, so that no weights are fetched for a model that will be refused.
            _checked_config(Path(snapshot_download(name, allow_patterns=[_CONFIG])))
            # If there is no such file, this makes the cache remember that.
            with suppress(RemoteEntryNotFoundError):
                hf_hub_download(name, _PREPROCESSING)
            return Path(snapshot_download(name, allow_patterns=[_CONFIG, *_WEIGHTS]))
    except UserError:
        raise
    except Exception as error:  # The hub's client lets those of its HTTP library through.
        raise UserError(
            f"[scans] encoder: '{name}' is not a folder, and could not be downloaded from the Hugging Face Hub "
            f"({first_line(error)}). Correct the name or, without internet, {_COPY}"
        ) from error
    raise UserError(f"[scans] encoder: '{name}' is not on this machine. Run `hf download {name}`, or {_COPY}")


def _is_complete(folder: Path) -> bool:
    """An interrupted download leaves the settings without the weights, or some shards without the others."""
    weights = _weights(folder)
    shards = weights and re.search(r"-of-(\d+)", weights[0].name)
    return len(weights) == (int(shards[1]) if shards else 1)


def first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:160] or type(error).__name__


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise UserError(
            f"{path.parent} has no {path.name}. Name the folder that holds a model's {_CONFIG} and {_WEIGHTS[0]}."
        ) from error
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Copy the encoder's folder again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a model's settings. Copy the encoder's folder again.")
    return content


def _checked_config(folder: Path) -> dict[str, Any]:
    config = _json(path := folder / _CONFIG)
    for key, value in _entries(config):
        if (key in _BRINGS_CODE and value) or ("_implementation" in key and value not in _BUILT_IN_IMPLEMENTATIONS):
            raise UserError(f"{path} asks for code from elsewhere ({key}), which is never run. {_OTHER}")
        if key in _BRINGS_A_MODEL and value:
            raise UserError(f"{path} builds on another model ({key}), which its hash would not cover. {_OTHER}")
    if "pretrained_cfg" in config or str(config.get("model_type")).startswith("timm"):
        raise UserError(f"{path} describes a model for the timm library, which is not supported. {_OTHER}")
    if "model_type" not in config or config.keys().isdisjoint({"num_channels", "image_size", "vision_config"}):
        raise UserError(f"{path} does not describe an image model. {_OTHER}")
    return config


def _entries(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _entries(value)
