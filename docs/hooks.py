"""What MkDocs adds to the pages as it builds the site: the README, the changelog, the API and the commands."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from typer.cli import get_docs_for_click

from surlon.cli import app

_ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for page, source in {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = (_ROOT / source).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"<!-- every name of (\w+) -->", lambda found: _names(found[1]), markdown)
    markdown = re.sub(r"<!-- every command -->", lambda _: _commands(), markdown)
    return markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md")


def _names(package: str) -> str:
    """An entry for each public name, with the functions before the classes."""
    return "\n".join(f"::: {package}.{name}\n" for name in sorted(import_module(package).__all__, key=str.swapcase))


def _commands() -> str:
    command = typer.main.get_command(app)
    text = get_docs_for_click(obj=command, ctx=typer.Context(command), name="surlon").partition("\n")[2]
    # The table of contents lists the commands. Click's \b marks a paragraph that keeps its lines.
    text = re.sub(r"\*\*Commands\*\*:\n\n.*?\n\n", "", text, flags=re.DOTALL)
    return re.sub("\b\n(.*?)\n\n", r"```\n\1\n```\n\n", text, flags=re.DOTALL)
