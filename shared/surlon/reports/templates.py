"""The templates that lie beside these modules."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape


def templates(**options: Any) -> Environment:
    """Those of HTML escape every value. `options` are Jinja's."""
    return Environment(
        loader=PackageLoader("surlon.reports", "."),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        **options,
    )
