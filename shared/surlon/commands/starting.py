"""Shortening the wait for torch."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

from surlon.core.threads import cores
from surlon.study.data import DataSettings

_LARGE_FILE = 2**24


@contextmanager
def importing_while_reading(data: DataSettings, module: str) -> Iterator[None]:
    """Import `module` on another core while the block reads a large table.

    A mistake in a small one is reported at once, and reading scans has imports of its own. An import that fails here
    fails again for the caller.
    """
    table = None if data.images else data.path
    with ThreadPoolExecutor(1) as pool:
        if table and table.is_file() and table.stat().st_size > _LARGE_FILE and cores() > 1:
            pool.submit(import_module, module)
        yield
