"""`import_traffic`: from a log, or from an engine's metrics, to a folder that a benchmark or a tune takes."""

import os
import re
from datetime import timedelta
from pathlib import Path

from txi_backend.api.serve import LOGGING
from txi_backend.config.base import parse_duration
from txi_backend.config.columns import parse_columns
from txi_backend.config.server import AttachConfig
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.traffic.description import Traffic
from txi_backend.traffic.folder import check_folder, write_folder
from txi_backend.traffic.from_log import import_log
from txi_backend.traffic.from_metrics import import_metrics
from txi_backend.traffic.models import hub_id
from txi_backend.traffic.scraping import from_page, from_url, saved_page
from txi_backend.traffic.window import parse_window

_ADDRESS = re.compile(r"\w+://.*|[\w.-]+:\d+(/.*)?")
_LONGEST_S = 90 * 86400


def import_traffic(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    keep_text: bool = False,
    window: str | float | timedelta | None = None,
    duration: str | float | timedelta | None = None,
    model: str | None = None,
    column: dict[str, str] | list[str] | None = None,
    reporter: Reporter = LOGGING,
) -> Traffic:
    """Describe the traffic in a log, a saved /metrics page, a running engine or Prometheus, as `txi import` does.

    With `out`, it also writes that folder, with the `config.yaml` of a workload.
    """
    path, folder = Path(source).expanduser(), None if out is None else Path(out).expanduser()
    wanted, columns = parse_window(window), parse_columns(column or {})
    duration_s = None if duration is None else parse_duration(duration)
    if duration_s is not None and not 0 < duration_s <= _LONGEST_S:
        raise InputError(f"--duration is {duration}; give a time above 0 and up to 90d, such as 10m")
    if folder:
        check_folder(folder, path)
    is_url = isinstance(source, str) and bool(_ADDRESS.fullmatch(source)) and not os.path.exists(source)  # noqa: PTH110
    page = None if is_url else saved_page(path)
    if (is_url or page) and (keep_text or columns):
        raise InputError(f"metrics have no {'text; drop --keep-text' if keep_text else 'columns; drop --column'}")
    if is_url:
        url = AttachConfig(url=source).url or ""
        imported = import_metrics(from_url(url, duration_s, wanted, model, reporter), model)
    elif page and wanted.named:
        raise InputError("one /metrics page has no times to choose a window by; drop --window")
    elif page:
        imported = import_metrics(from_page(page, path, duration_s, model), model)
    elif duration_s:
        raise InputError(f"--duration is for metrics; for the busiest {duration} of a log, give --window {duration}")
    else:
        imported = import_log(path, wanted, model, columns, keep_text, reporter)
    traffic = imported.traffic
    is_alias = model and not hub_id(model) and not Path(model).exists()
    traffic.model_to_serve = hub_id(traffic.model) if is_alias else hub_id(model) or model or hub_id(traffic.model)
    if folder:
        write_folder(folder, imported)
        traffic.folder = str(folder)
    return traffic
