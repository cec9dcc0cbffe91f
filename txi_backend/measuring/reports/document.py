"""Renders a template as one self-contained HTML file, with its styles, its charts' data and their scripts.

A page is written after every run, so plotly's Python package, which is slow to import, only supplies its script.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from txi_backend.core.display import printable
from txi_backend.core.files import write_atomically
from txi_backend.errors import TxiError
from txi_backend.measuring.store.folder import check_replaceable

_ASSETS = Path(__file__).with_name("page")
_SHARED_SCRIPT = "txi-plotly.min.js"


def write_document(
    out: Path, template: str, *, script: str, data: dict[str, Any], in_matrix: bool = False, **context: Any
) -> None:
    """Write a template that extends base.html, which needs a `title` and a `started`. `script` draws `data`.

    A page `in_matrix` shares one copy of plotly's script with the other variants, in the folder above its own.
    """
    check_replaceable(out)
    body = render(template, data=data, in_matrix=in_matrix, **context)
    # With `<` escaped, no string in the data can close its element or open a comment.
    encoded = msgspec.json.encode(data).replace(b"<", b"\\u003c")
    style, helpers, drawing = ((_ASSETS / name).read_bytes() for name in ("report.css", "plots.js", script))
    head, _, rest = body.encode().partition(b"</head>")
    if in_matrix and not (shared := out.parent.parent / _SHARED_SCRIPT).exists():
        write_atomically(shared, _plotly())
    plotly = (f'<script src="../{_SHARED_SCRIPT}">'.encode(),) if in_matrix else (b"<script>", _plotly())
    write_atomically(
        out,
        *(head, b"<style>", style, b"</style></head>", rest),
        *(b'<script type="application/json" id="data">', encoded, b"</script>"),
        *(*plotly, b"</script><script>", helpers, drawing, b"</script></body></html>\n"),
    )


def render(template: str, **context: Any) -> str:
    return _templates().get_template(template).render(**context)


@cache
def _templates() -> Environment:
    loader = FileSystemLoader(_ASSETS)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=_as_text)


def _as_text(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _plotly() -> bytes:
    spec = find_spec("plotly")
    if spec and spec.origin and (script := Path(spec.origin).parent / "package_data" / "plotly.min.js").is_file():
        return script.read_bytes()
    raise TxiError("the page needs plotly's script, which is missing; run `pip install --force-reinstall plotly`")
