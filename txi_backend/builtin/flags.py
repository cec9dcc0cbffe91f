"""The command line. It also accepts TGI's and TEI's flags, so that this server's image can replace theirs."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache, partial
from importlib import metadata
from typing import Any

GENERATION_TASKS = ("text-generation", "image-text-to-text")
TASKS = (*GENERATION_TASKS, "feature-extraction", "text-ranking", "text-classification")
_DTYPES = ("float32", "float16", "bfloat16")

# Ignoring these flags changes neither the model nor its answers.
_IGNORED = (
    *("--cors-allow-origin", "--cuda-graphs", "--disable-custom-kernels", "--disable-grammar-support"),
    *("--disable-spans", "--enable-prefill-logprobs", "--env", "--json-output"),
    *("--master-addr", "--master-port", "--max-best-of", "--max-top-n-tokens", "--max-waiting-tokens"),
    *("--otlp-endpoint", "--otlp-service-name", "--prometheus-port", "--shard-uds-path", "--tokenization-workers"),
    *("--uds-path", "--usage-stats", "--validation-workers", "--waiting-served-ratio"),
)
# Ignoring these would serve something other than what was asked for. Only the value listed here is accepted.
_REFUSED = {
    "--num-shard": "1",
    "--sharded": "false",
    "--speculate": "0",
    **dict.fromkeys(("--quantize", "--kv-cache-dtype", "--lora-adapters", "--rope-factor", "--rope-scaling")),
    **dict.fromkeys(("--dense-path", "--tokenizer-config-path", "--weights-cache-override")),
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def _flag(group: str, help: str | None = None, *aliases: str, env: str = "", **options: Any) -> Any:
    """A setting that is read from the flag of its name, or else from the variable `env`. `options` go to argparse."""
    return field(metadata={"group": group, "aliases": aliases, "env": env, "options": options | {"help": help}})


_model, _network = partial(_flag, "model"), partial(_flag, "network")
_limit = partial(_flag, "limits (where two defaults are given, the first is for generation)", type=_count, metavar="N")


@dataclass(frozen=True, repr=False)  # It holds secrets.
class Settings:
    model_id: str = _model("a folder or a Hub id (or set MODEL_ID)", env="MODEL_ID")
    revision: str | None = _model("a branch, tag or commit of a Hub model")
    served_model_name: str = _model("the model name used in replies (default: the model id)")
    task: str | None = _model("what to serve (default: inferred from the model's files)", choices=TASKS)
    tokenizer: str | None = _model("a folder or a Hub id (default: the model's)")
    device: str = _model(choices=("cpu", "cuda"), default="cpu")
    dtype: str | None = _model("default: float32 on the CPU, else the model's", choices=_DTYPES)
    cuda_memory_fraction: float | None = _model("the fraction of the GPU's memory that PyTorch may use", type=float)
    seed: int | None = _model("the seed for sampling requests that do not give their own", type=int)
    pooling: str | None = _model("use this pooling instead of the model's", choices=("cls", "mean", "last-token"))
    default_prompt: str | None = _model("text to put before each input that is embedded")
    default_prompt_name: str | None = _model("use this prompt from the model's sentence-transformers settings")
    trust_remote_code: bool = _model(action="store_true")
    huggingface_hub_cache: str | None = _model(metavar="FOLDER")
    hf_token: str | None = _model("a Hub token (it is safer to set HF_TOKEN)", "--hf-api-token", metavar="TOKEN")

    hostname: str = _network(default="127.0.0.1")
    port: int = _network("0 picks a free port (or set PORT)", "-p", type=int, default=3000, env="PORT")
    api_key: str | None = _network("require this bearer token (or set API_KEY)", env="API_KEY")
    graceful_termination_timeout: int = _network(
        "how long open requests may take to finish after SIGTERM (120)", type=int, default=120, metavar="SECONDS"
    )

    max_concurrent_requests: int | None = _limit("queued and running inputs (128; 512)")
    max_input_tokens: int | None = _limit("tokens per input (the model's limit)", "--max-input-length")
    max_total_tokens: int | None = _limit("prompt and output tokens per request (the model's limit)")
    max_batch_size: int | None = _limit("inputs per batch (no limit)", "--max-batch-requests")
    max_batch_tokens: int | None = _limit("input tokens per forward pass (4096; 16384)", "--max-batch-prefill-tokens")
    max_batch_total_tokens: int | None = _limit("prompt and output tokens of all running requests (no limit)")
    max_client_batch_size: int | None = _limit("inputs per request (4; 32)")
    max_stop_sequences: int = _limit("stop sequences per request (4)", default=4)
    payload_limit: int = _limit("bytes per request body (2000000)", default=2_000_000)
    auto_truncate: bool = _limit(nargs="?", type=_boolean, const=True, default=True, metavar="true|false")

    ignored: tuple[str, ...] = ()


def version() -> str:
    return metadata.version("txi-backend")


def parse(argv: Sequence[str] | None = None) -> Settings:
    """Read the command line, or exit with 2."""
    parser = _parser()
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        # The message leaves out the values, because a mistyped --api-key is followed by a secret.
        names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        parser.error(f"unrecognized arguments: {' '.join(names) or 'a value without a flag'}")
    values = vars(namespace)
    for flag, harmless in _REFUSED.items():
        if (value := values.pop(flag)) not in (None, harmless):
            parser.error(f"the built-in server cannot honour {flag} {value}; leave it out, or use TGI or TEI")
    ignored = tuple(flag for flag in _IGNORED if values.pop(flag) is not None)
    values["served_model_name"] = values["served_model_name"] or values["model_id"]
    settings = Settings(**values, ignored=ignored)

    if not settings.model_id:
        parser.error("--model-id is required")
    if not 0 <= settings.port <= 65535:
        parser.error("--port must be between 0 and 65535")
    if (settings.max_input_tokens or 0) >= (settings.max_total_tokens or float("inf")):
        parser.error("--max-input-tokens must be below --max-total-tokens")
    if settings.cuda_memory_fraction is not None and not 0 < settings.cuda_memory_fraction <= 1:
        parser.error("--cuda-memory-fraction must be above 0 and at most 1")
    if settings.default_prompt and settings.default_prompt_name:
        parser.error("--default-prompt and --default-prompt-name exclude each other")
    return settings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m txi_backend.builtin",
        usage="%(prog)s --model-id MODEL [options]",
        description="Serve a transformers model on TGI's or TEI's routes, and on OpenAI's.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version())
    group = cache(parser.add_argument_group)
    for setting in fields(Settings):
        if about := setting.metadata:
            flag = "--" + setting.name.replace("_", "-")
            action = group(about["group"]).add_argument(flag, *about["aliases"], **about["options"])
            action.default = os.environ.get(about["env"]) or action.default
    for flag in (*_IGNORED, *_REFUSED):
        parser.add_argument(flag, dest=flag, nargs="?", const="true", help=argparse.SUPPRESS)
    return parser
