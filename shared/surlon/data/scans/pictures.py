"""Images without a position in space: NumPy arrays, PNG, JPEG and TIFF."""

from functools import lru_cache
from io import BytesIO
from math import prod
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from surlon.data.scans.errors import ScanError, damaged, refuse_oversized

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")


@lru_cache(maxsize=64)
def _layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing a header takes longer than reading a small array, and a cohort's headers are mostly one."""
    file = BytesIO(header)
    return npy.read_array_header_1_0(file) if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0(file)


def read_array(path: str) -> NDArray[np.float32]:
    try:
        with open(path, "rb", buffering=2**16) as file:  # noqa: PTH123
            shape, fortran, dtype = _layout(file.read(10) + file.readline(2**16))
            refuse_oversized(path, shape)
            if dtype.kind not in "biuf":
                raise ScanError(path, "does not hold real numbers", f" but {dtype}. Save it as float32.")
            values = np.ndarray(shape, dtype, file.read(prod(shape) * dtype.itemsize), order="F" if fortran else "C")
    except (ValueError, TypeError, SyntaxError, TokenError, EOFError) as error:
        raise damaged(path, error) from error
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def read_picture(path: str) -> NDArray[np.float32]:
    """Grey values, with 8 and 16 bits both brought to the range 0 to 1. The pages of a TIFF are a last axis."""
    from PIL import Image, ImageOps, ImageSequence

    def grey(page: Image.Image) -> NDArray[np.float32]:
        page = ImageOps.exif_transpose(page)
        if page.mode.startswith("I;16"):
            return np.asarray(page, np.float32) / np.float32(65_535)
        if page.mode in ("I", "F"):
            return np.asarray(page, np.float32)
        return np.asarray(page.convert("L"), np.float32) / np.float32(255)

    try:
        with Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"]) as picture:
            pages = getattr(picture, "n_frames", 1) if picture.format == "TIFF" else 1
            refuse_oversized(path, (*picture.size, pages))
            return (
                np.stack([grey(page) for page in ImageSequence.Iterator(picture)], -1) if pages > 1 else grey(picture)
            )
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ScanError(path, "is too large", f": {error} Downsample it.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise damaged(path, error) from error
