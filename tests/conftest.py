import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("surlon", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("surlon")


@pytest.fixture(scope="session", autouse=True)
def _scan_cache_outside_home(tmp_path_factory):
    os.environ["SURLON_CACHE"] = str(tmp_path_factory.mktemp("scan-cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which are not part of the project."""
    folder = Path(os.environ.get("SURLON_REAL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; SURLON_REAL_DATA names their folder")
    return folder
