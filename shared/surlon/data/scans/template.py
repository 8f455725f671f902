"""The template: MNI152 from nilearn's copy, or the study's own, which travels inside the study."""

import base64
import threading
import zlib
from functools import lru_cache
from importlib.util import find_spec
from math import prod
from pathlib import Path

import numpy as np

from surlon.core.errors import UserError
from surlon.data.scans.errors import ScanError
from surlon.data.scans.sampling import Matrix, Sampler, grid_in, lengths, scaling
from surlon.data.scans.shaping import resize
from surlon.data.scans.target import Target, foreground
from surlon.data.scans.volumes import Volume, read_volume
from surlon.study.scans import MNI152, ScanSettings

MNI152_BOX = scaling((160, 192, 160), (-80, -112, -72))
"""The brain and a few millimetres around it."""
_MNI152_FILE = "datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
_PACKED_SHAPE = (80, 80, 80)
_PACKED_VERSION = b"\x01"
_BOX_BYTES = 16 * 8
_loading = threading.Lock()


def read_mni152(image: str = "t1") -> Volume:
    """The T1 template without its skull, or the probability of `gm` or `wm`."""
    # Importing nilearn takes seconds, and only its file is needed.
    package = find_spec("nilearn")
    if package is None or not (path := Path(package.origin or "").parent / _MNI152_FILE.format(image)).exists():
        raise UserError("registering scans needs the MNI152 template, which comes with nilearn. Install surlon again.")
    return _read(path).volume


def _read(path: Path) -> Sampler:
    try:
        volume = read_volume(str(path))
    except (ScanError, FileNotFoundError) as error:
        raise UserError(f'[scans] template is "mni152", "none" or a volume\'s path: {error}') from error
    if not isinstance(volume, Volume):
        raise UserError(f"[scans] template: {path} is one slice. Give a volume.")
    return Sampler(volume)


def pack_template(path: Path) -> str:
    """As text, and no finer than registration needs."""
    template = _read(path)
    values = resize(template.volume.values - np.float32(template.background), _PACKED_SHAPE)
    grey = np.rint(np.minimum(values / (np.percentile(values, 99.9) or values.max()), 1) * 255).astype(np.uint8)
    content = _PACKED_VERSION + template.box.astype("<f8").tobytes() + grey.tobytes()
    return base64.b64encode(zlib.compress(content)).decode()


def _unpack(packed: str | None) -> tuple[Sampler, Matrix]:
    size = 1 + _BOX_BYTES + prod(_PACKED_SHAPE)
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(packed or ""), size)
    except (ValueError, zlib.error):
        content = b""
    if len(content) != size or not content.startswith(_PACKED_VERSION):
        raise UserError("the study holds no usable copy of its template. Load it from its file, with `load_study`.")
    box = np.frombuffer(content, "<f8", 16, 1).reshape(4, 4)
    values = np.frombuffer(content, np.uint8, offset=1 + _BOX_BYTES).reshape(_PACKED_SHAPE).astype(np.float32)
    return Sampler(Volume(values, grid_in(box, _PACKED_SHAPE))), box


def template_box(settings: ScanSettings) -> Matrix:
    """What a prepared scan covers. For MNI152 it is known without the template itself."""
    return MNI152_BOX if settings.template == MNI152 else template_target(settings).box


def template_target(settings: ScanSettings) -> Target:
    with _loading:
        return _target(settings.template, settings.template_image)


@lru_cache(maxsize=2)
def _target(name: str, packed: str | None) -> Target:
    sampler, box = (Sampler(read_mni152()).overview, MNI152_BOX) if name == MNI152 else _unpack(packed)
    return Target(sampler, foreground(sampler, margin=lengths(box).mean() / 85), box)
