"""A frozen pretrained encoder, which turns one picture into features."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from math import isqrt
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from surlon.core.arrays import Singles
from surlon.core.errors import UserError
from surlon.data.scans.encoder_files import EncoderFiles, encoder_files, first_line
from surlon.study.scans import ScanSettings

_IMAGENET_MEAN, _IMAGENET_SPREAD, _USUAL_SIDE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224
_loading, _counting = threading.Lock(), threading.Lock()
_threads_before: list[int] = []
"""One entry for each picture that is being encoded."""


class Encoder:
    """Its features are the mean over all places of the last layer, and then the class token, if there is one."""

    def __init__(self, files: EncoderFiles) -> None:
        preprocessing, self.model = files.preprocessing, _model(files)
        config = self.model.config
        self.channels = getattr(config, "num_channels", 3)
        self.size = _size(preprocessing, getattr(config, "image_size", None))
        mean, spread = preprocessing.get("image_mean", _IMAGENET_MEAN), preprocessing.get("image_std", _IMAGENET_SPREAD)
        mean, spread = (mean, spread) if preprocessing.get("do_normalize", True) else (0, 1)
        self.mean, self.spread = (np.array(each, np.float32).reshape(-1, 1, 1) for each in (mean, spread))
        self.range = 255 * (
            preprocessing.get("rescale_factor", 1 / 255) if preprocessing.get("do_rescale", True) else 1
        )
        trial = np.random.default_rng(0).random((3, *self.size), np.float32)
        first = self.features(trial)
        if not np.isfinite(first).all() or not np.array_equal(first, self.features(trial)):
            raise ValueError("it does not give the same finite features for the same picture")
        self.width = len(first)

    def features(self, picture: Singles) -> Singles:
        """(width,) of a picture, which is (3 or 1, rows, columns) and from 0 to 1."""
        places, whole = self._last_layer(picture)
        return np.concatenate([places.mean(axis=(0, 1)), whole])

    def local_features(self, picture: Singles, grid: int) -> Singles:
        """(grid², width) of each cell, row by row. The class token has no place, and is NaN."""
        places, whole = self._last_layer(picture)
        cells = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(places).permute(2, 0, 1), grid).flatten(1).T
        return np.pad(cells.numpy(), ((0, 0), (0, len(whole))), constant_values=np.nan)

    def _last_layer(self, picture: Singles) -> tuple[Singles, Singles]:
        """(rows, columns, features), and the class token. The whole picture is stretched to fit: nothing is cropped."""
        fitted = np.array([Image.fromarray(each).resize(self.size[::-1], Image.Resampling.BICUBIC) for each in picture])
        pixels = (fitted.clip(0, 1) * np.float32(self.range) - self.mean) / self.spread
        pixels = pixels if len(pixels) == self.channels else pixels.mean(0, keepdims=True).repeat(self.channels, 0)
        with _one_thread(), torch.inference_mode():
            layer = self.model(pixel_values=torch.from_numpy(pixels)[None]).last_hidden_state[0].numpy()
        if layer.ndim == 3:
            return layer.transpose(1, 2, 0), np.zeros(0, np.float32)
        columns = isqrt(len(layer) * self.size[1] // self.size[0])
        rows = columns * self.size[0] // self.size[1]
        # Before the patches stand the class token and any registers.
        before, patches = np.split(layer, [len(layer) - rows * columns])
        return patches.reshape(rows, columns, -1), before[:1].ravel()


def load_encoder(settings: ScanSettings) -> Encoder:
    """The study's, from this machine's disk alone. It is loaded once."""
    files = encoder_files(settings)
    with _loading:
        encoder = _loaded(files)
    if settings.encoder_width not in (None, encoder.width):
        raise UserError(
            f"{files.folder} gives {encoder.width} features, not [scans] encoder_width = {settings.encoder_width}. "
            "Remove that key."
        )
    return encoder


@lru_cache(maxsize=1)
def _loaded(files: EncoderFiles) -> Encoder:
    try:
        # Building a model draws random weights, which must not move anybody's seeded sequence.
        with torch.random.fork_rng(devices=[]):
            return Encoder(files)
    except UserError:
        raise
    except Exception as error:  # Each architecture has its own ways to fail.
        raise UserError(
            f"{files.weights[0]} cannot be used as an image encoder: {first_line(error).rstrip('.')}. If the file is "
            "damaged, copy it again. Otherwise choose another model, such as facebook/dinov2-small."
        ) from error


def _model(files: EncoderFiles) -> Any:
    """The library gets the settings and the tensors, and no name or path. So it can fetch nothing, and run no code."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING
    from transformers.utils import logging

    settings = files.config
    if settings["model_type"] not in CONFIG_MAPPING:
        raise ValueError(f"this release of transformers has no model type '{settings['model_type']}'")
    config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    architectures: Any = MODEL_MAPPING[type(config)]
    architecture = architectures[0] if isinstance(architectures, tuple) else architectures
    tensors = {name: tensor for path in files.weights for name, tensor in load_file(path).items()}
    # It would list the unused weights of a classifier's head, at length.
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, loading = architecture.from_pretrained(
            None,
            config=config,
            # Copies, because a file that is mapped into memory can change after it was hashed.
            state_dict={name: tensor.clone() for name, tensor in tensors.items()},
            dtype=torch.float32,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
    if missing := sorted(name for name in loading["missing_keys"] if "pooler" not in name):
        raise ValueError(f"it lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return getattr(model, "vision_model", model).eval()


def _size(preprocessing: dict[str, Any], of_model: Any) -> tuple[int, int]:
    """The rows and columns that the model was trained on."""
    cropped = preprocessing.get("do_center_crop") and preprocessing.get("crop_size")
    size = cropped or preprocessing.get("size") or of_model or _USUAL_SIDE
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    rows, columns = np.broadcast_to(size, 2).tolist()
    return rows, columns


@contextmanager
def _one_thread() -> Iterator[None]:
    """Sums that are split between threads round differently, and a site hashes the features."""
    with _counting:
        # A thread takes its count from the latest setting when it first asks, so only the first to come knows it.
        own = torch.get_num_threads()
        _threads_before.append(_threads_before[0] if _threads_before else own)
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _counting:
            torch.set_num_threads(_threads_before.pop())
