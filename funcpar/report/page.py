"""Renders a plan as one web page that needs no other file.

The page is a fixed script and its data, which is compressed because a deep model repeats itself. The script
writes every name as text, and the page's content security policy lets nothing else run or load.
"""

import base64
import hashlib
import html
import json
import string
import zlib
from importlib import resources

from funcpar.planner.plan import Plan
from funcpar.report.page_data import page_data

_SCRIPTS = ("page.js", "tensors.js", "timeline.js", "collectives.js")


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def page(plan: Plan) -> str:
    """Returns the HTML of the plan's page."""
    script = "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps(page_data(plan), separators=(",", ":"), allow_nan=False)
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=base64.b64encode(zlib.compress(data.encode())).decode(),
    )


def framed(plan: Plan) -> str:
    """Returns HTML that embeds the plan's page in another, such as a notebook, and isolates the two."""
    return (
        '<div style="height:760px;resize:vertical;overflow:hidden">'
        '<iframe title="funcpar plan" sandbox="allow-scripts" style="width:100%;height:100%;border:0" '
        f'srcdoc="{html.escape(page(plan))}"></iframe></div>'
    )
