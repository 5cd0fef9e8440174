"""Writing an offline HTML page from one of this package's templates."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import require
from tokenloom.core.printable import printable


def html_file(out: StrPath, flag: str) -> Path:
    """The path to write a page to. Other suffixes are refused, so that a slip overwrites no data."""
    target = Path(out).expanduser()
    is_html_file = target.suffix.lower() in (".html", ".htm") and not target.is_dir()
    require(is_html_file, f"{flag} must name an .html file, and {target} does not.")
    return target


def render(template: str, has_plots: bool, **values: Any) -> str:
    """With `has_plots`, the template also gets plotly.js and `page.js` as `script`, and their `script_hash`."""
    # Autoescaping keeps names, settings and samples from becoming markup. As a second line of defence, the page's
    # content security policy forbids every request, and every script except ours, which it knows by its hash.
    loader = jinja2.PackageLoader("tokenloom.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_finalize)
    if has_plots:
        from plotly.offline import get_plotlyjs

        script = f"{get_plotlyjs()};\n{environment.get_template('page.js').render()}"
        values |= {"script": script, "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}
    return environment.get_template(template).render(values)


def _finalize(value: Any) -> Any:
    """Replace what a page cannot show, in each text that a template prints. The script is left as it is."""
    return printable(value) if type(value) is str else value
