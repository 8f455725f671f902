"""What can be wrong with one scan."""

from math import prod

MAX_VOXELS = 2**28


class ScanError(Exception):
    """A file, what is wrong with it, and the remedy. The caller adds the patient and the visit."""

    def __init__(self, path: str, kind: str, detail: str) -> None:
        super().__init__(f"{path if path.isprintable() else repr(path)} {kind}{detail}")
        self.path, self.kind = path, kind


def damaged(path: str, cause: object) -> ScanError:
    reason = str(cause).strip().split("\n")[0][:120]
    return ScanError(path, "is cut short, damaged or not a scan", f" ({reason}). Copy or export it again.")


def refuse_oversized(path: str, shape: tuple[int, ...]) -> None:
    if prod(map(int, shape)) > MAX_VOXELS:
        size = " × ".join(map(str, shape))
        raise ScanError(path, "is too large", f": {size}, past the limit of {MAX_VOXELS:,} voxels. Downsample it.")
