"""Opens the result file of another benchmark tool, and says how that tool defines its figures."""

import json
from pathlib import Path
from typing import Any

from txi_backend.core.text import text_of
from txi_backend.errors import InputError
from txi_backend.measuring.compare.optimum_results import OPTIMUM, optimum_side
from txi_backend.measuring.compare.serving_results import SGLANG, VLLM, serving_side
from txi_backend.measuring.compare.sides import (
    Side,
)

DEFINITIONS = {
    VLLM: [
        "vLLM's Python client ends TTFT at the first chunk, even one with only a role; txi ends it at the first token.",
        "vLLM's latency (e2el) ends at the last chunk and txi's at the end of the reply. TPOT is the same in both.",
    ],
    SGLANG: [
        "SGLang's client ends TTFT at the first chunk with text. Its TPOT runs from there to the end of the reply, "
        "where txi's ends at the last token.",
    ],
    OPTIMUM: [
        "optimum-benchmark does not stream: its TTFT here is `prefill`, a separate call for one token, and it has no "
        "TPOT.",
        "optimum-benchmark times a whole batch of parallel requests, with the same input each time, which a prefix "
        "cache speeds up; txi times each request.",
        "optimum-benchmark's throughput is the volume asked for over the mean latency, less prefill for tokens; txi "
        "and vLLM divide what the server produced by the stage's duration.",
    ],
}
"""The notes that are shown when a tool's file is compared with a different tool's result."""

_KINDS = (
    "a txi run, a result of `vllm bench serve --save-result` or of SGLang's serving benchmark, "
    "or optimum-benchmark's benchmark_report.json"
)
_OPTIMUM_CALLS = ("generate", "prefill", "decode", "forward")


def read_other_tool(path: Path) -> Side:
    try:
        results = _objects(_text(path))
        if results and all("completed" in result and "request_throughput" in result for result in results):
            return serving_side(path, results)
        if results and any(call in results[0].get("report", results[0]) for call in _OPTIMUM_CALLS):
            if len(results) > 1:
                raise InputError(f"{path} holds {len(results)} results without their loads; keep one line of it")
            return optimum_side(path, results[0])
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; give {_KINDS}") from None
    except (ValueError, ArithmeticError, TypeError, AttributeError, LookupError) as error:
        raise InputError(f"{path} is damaged or of another kind ({error}); give {_KINDS}") from None
    raise InputError(f"{path} is not a result that txi knows; give {_KINDS}")


def _text(path: Path) -> str:
    try:
        return text_of(path.read_bytes(), path)
    except InputError:
        raise InputError(f"{path} is not text in an encoding that txi reads; give {_KINDS}") from None


def _objects(text: str) -> list[dict[str, Any]]:
    """One JSON object, several in a row, or a list of them."""
    found: list[dict[str, Any]] = []
    rest = text.strip()
    while rest:
        value, end = json.JSONDecoder().raw_decode(rest)
        found += value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip()
    return found
