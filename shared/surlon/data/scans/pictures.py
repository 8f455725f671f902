"""Images without a position in space: NumPy arrays, PNG, JPEG and TIFF."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from io import BytesIO
from itertools import islice
from math import ceil, prod, sqrt
from tokenize import TokenError
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from surlon.data.scans.errors import ScanError, damaged, refuse_oversized

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
MOST_PIXELS = 1200**2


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
    pages = _read_pages(path, lambda page: _deep(page) if _is_deep(page) else _shallow(page.convert("L")))
    return np.stack(pages, -1) if len(pages) > 1 else pages[0]


def read_colours(path: str) -> NDArray[np.float32]:
    """(3, rows, columns) red, green and blue, or (1, rows, columns) grey, of at most `MOST_PIXELS`."""
    first, *others = _read_pages(path, _colours)
    if others:
        raise ScanError(path, "has several pages", f" ({len(others) + 1}). Save the one that you want as its own file.")
    return first


def reduction(size: Sequence[int]) -> int:
    """The whole factor that brings a picture down to `MOST_PIXELS`."""
    return ceil(sqrt(prod(size) / MOST_PIXELS))


def _colours(page: "Image") -> NDArray[np.float32]:
    from PIL import Image

    factor = reduction(page.size)
    if _is_deep(page):
        return np.asarray(Image.fromarray(_deep(page)).reduce(factor))[None]
    if page.has_transparency_data:
        # As a viewer shows it. Slide scanners leave what they did not scan transparent, and glass is white.
        page = Image.alpha_composite(Image.new("RGBA", page.size, "white"), page.convert("RGBA"))
    return np.ascontiguousarray(_shallow(page.convert("RGB").reduce(factor)).transpose(2, 0, 1))


def _is_deep(page: "Image") -> bool:
    """Whether it is grey with more than 8 bits, which Pillow's conversions would clip."""
    return page.mode.startswith(("I", "F"))


def _deep(page: "Image") -> NDArray[np.float32]:
    return np.asarray(page, np.float32) / np.float32(65_535 if page.mode.startswith("I;16") else 1)


def _shallow(page: "Image") -> NDArray[np.float32]:
    return np.asarray(page, np.float32) / np.float32(255)


def _read_pages(path: str, values: "Callable[[Image], NDArray[np.float32]]") -> list[NDArray[np.float32]]:
    """Each page the right way up. A TIFF's smaller pages are previews of its first, and are passed over."""
    from PIL import Image, ImageOps, ImageSequence

    try:
        with Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"]) as picture:
            size, count = picture.size, getattr(picture, "n_frames", 1) if picture.format == "TIFF" else 1
            refuse_oversized(path, (*size, count))
            pages = (page for page in islice(ImageSequence.Iterator(picture), count) if prod(page.size) >= prod(size))
            found = [values(ImageOps.exif_transpose(page)) for page in pages]
            if len({page.shape for page in found}) > 1:
                raise ValueError("its pages differ in size")
            return found
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ScanError(path, "is too large", f": {error} Downsample it.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise damaged(path, error) from error
