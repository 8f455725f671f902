import re
import subprocess
import sys
from html.parser import HTMLParser
from importlib import import_module
from pathlib import Path

import pytest

from surlon.study.reference import reference_page

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The strict build fails on a broken link or anchor, in the README too, and on a page that the nav lacks."""
    folder = tmp_path_factory.mktemp("manual")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
    assert built.returncode == 0, built.stderr
    return folder


class Loads(HTMLParser):
    """The addresses that a page loads without a click."""

    def __init__(self, page):
        super().__init__()
        self.addresses = []
        self.feed(page.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.addresses += [value for name, value in attrs if name == "src" or (name == "href" and tag != "a")]


def test_the_study_reference_is_up_to_date():
    assert (ROOT / "docs" / "study-file.md").read_text(encoding="utf-8") == reference_page()


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_site_loads_nothing_from_another_host(site):
    addresses = {address for page in site.glob("*.html") for address in Loads(page).addresses}
    assert any(address.endswith(".js") for address in addresses)
    assert [address for address in addresses if "//" in address] == []
    assert [page.name for page in site.glob("*.html") if 'class="mermaid"' in page.read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("package", ["surlon", "surlon_client", "surlon_server", "surlon_sim"])
def test_the_api_page_has_every_public_name(site, package):
    entries = re.findall(rf'<h3 id="{package}\.(\w+)"', (site / "api.html").read_text(encoding="utf-8"))
    assert set(entries) == set(import_module(package).__all__)


def test_the_commands_page_reaches_the_nested_commands(site):
    page = (site / "commands.html").read_text(encoding="utf-8")
    assert "surlon site approve" in page and "--trust-coordinator" in page
