"""What the tests of real processes share."""

import pytest

from benchmarks.small_federation import MARKER, SITES, STUDY, write_cohort, write_study
from surlon_server.nginx import nginx_program

__all__ = ["MARKER", "SITES", "STUDY", "needs_nginx", "write_cohort", "write_study"]

needs_nginx = pytest.mark.skipif(nginx_program() is None, reason="nginx is not installed")
