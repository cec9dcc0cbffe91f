"""The `server` section: a server to launch, or one that already runs."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import unquote_plus, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, field_validator, model_validator

from txi_backend.config.base import Count, Seconds, Section, as_list
from txi_backend.config.slurm import SlurmConfig
from txi_backend.core.secrets import MASK, is_secret_name, mask_shapes, remember
from txi_backend.core.types import TASK_KINDS

EngineName = Literal["auto", "tgi", "tei", "vllm", "sglang", "llamacpp", "trtllm", "builtin"]
RuntimeName = Literal["auto", "docker", "process", "kubernetes", "apptainer", "slurm"]
SPECULATION_METHODS = ("ngram", "mtp")
"""Any other value of `speculation` is a draft model."""
SIF = ".sif"
"""How the name of an image in Apptainer's format ends."""

_TASK_NAMES = {
    "generate": "text-generation",
    "generation": "text-generation",
    "embed": "feature-extraction",
    "embedding": "feature-extraction",
    "embeddings": "feature-extraction",
    "rerank": "text-ranking",
    "reranking": "text-ranking",
    "classify": "text-classification",
    "classification": "text-classification",
}


def _task(name: str) -> str:
    task = _TASK_NAMES.get(name, name)
    if task not in TASK_KINDS:
        raise ValueError(f"txi cannot serve the task {name!r}; it serves {', '.join(TASK_KINDS)}")
    return task


def _joined(value: object) -> object:
    """Let `0` and `[0, 1]` stand for the strings `"0"` and `"0,1"`."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if type(value) is int else value


def _text(value: object) -> object:
    return str(value) if isinstance(value, os.PathLike) or type(value) is int else value


def _at_home(path: str) -> str:
    if (expanded := os.path.expanduser(path)).startswith("~"):  # noqa: PTH111 (Path's own raises RuntimeError.)
        raise ValueError(f"{path} names the home folder of an unknown user; write the whole path")
    return expanded


def _size(value: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)?([kmg]b?|b)?", value.lower()):
        raise ValueError(f"{value!r} is not a size; write it like 512m or 16g")
    return value.lower()


def _served_name(name: str) -> str:
    if not name.isprintable() or name != name.strip() or name.startswith("-"):
        raise ValueError("a model's name is one line that starts with no dash or space, such as chat or acme/chat-v2")
    return name


def _switch_or_count(value: object) -> object:
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if value is not None and (not isinstance(value, int) or value < 0):
        raise ValueError("expected true, false, or a number of GPUs")
    return False if type(value) is int and value in (0, 1) else value


def _speculation(value: object) -> object:
    if value is True:
        raise ValueError("name the method: ngram, mtp, or a draft model")
    word = str(value).lower().replace("n-gram", "ngram")
    return None if word in ("none", "off", "false") else word if word in SPECULATION_METHODS else value


def _key_or_none(value: object) -> object:
    if value is None or value is False:
        return value
    value = _text(value)
    if value == MASK:
        raise ValueError("this is the mask that txi saves in place of a key; give the real key, or set TXI_API_KEY")
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise ValueError("an API key is printable ASCII without spaces; check it for a stray newline")
    remember(value)
    return value


Task = Annotated[str, AfterValidator(_task)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Place = Annotated[Text, AfterValidator(_at_home)]
"""A path, or a name on the Hub."""
File = Annotated[Path, AfterValidator(lambda path: Path(_at_home(str(path))))]
Size = Annotated[str, BeforeValidator(_text), AfterValidator(_size)]


class Merge(Section):
    """A model made by mergekit from a recipe."""

    merge: File


class KubernetesConfig(Section):
    """Where and how a launch runs on a cluster."""

    context: str | None = None
    """The kubeconfig's context. By default its current one."""
    namespace: str | None = None
    """By default the context's own."""
    runtime_class: str | None = None
    """For server pods. k3s needs `nvidia` here to hand over GPUs."""
    node_selector: dict[str, str] = {}
    """For server pods. `kubernetes.io/arch: arm64` also selects the engine's ARM image."""
    resources: dict[Literal["requests", "limits"], dict[str, str | int | float]] = {}
    """The server's resources, as in a pod spec. Without them it asks for no CPU, and gets little on a busy node."""
    tolerations: list[dict[str, Any]] = []
    """For all pods. A GPU pod tolerates its resource's usual taint anyway."""
    pull_secrets: Annotated[list[str], BeforeValidator(as_list)] = []
    """The Secrets with which all pods pull their images."""
    cache_claim: str | None = None
    """A persistent volume claim for the model cache. Without a cache, each pod fetches the model again."""
    cache_path: str | None = None
    """A path on the node for the model cache, in place of a claim."""
    client_image: str | None = None
    """Your copy of the image from `txi image build client`."""

    @field_validator("*")
    @classmethod
    def _refuse_secrets(cls, value: object) -> object:
        if mask_shapes(text := json.dumps(value, default=str)) != text:
            raise ValueError("it holds a token or a password, which everyone who reads the pod would see; remove it")
        return value


class ServerConfig(Section):
    """A server to launch. None leaves the choice to txi or the engine."""

    near_names: ClassVar[dict[str, str]] = {
        "startup_timeout": "connection_timeout",
        "model_id": "model",
        "served_model_name": "served_name",
        "env": "environment",
        "quantization": "quantize",
        "tensor_parallel_size": "num_shard",
        "data_parallel_size": "data_parallel",
        "enable_expert_parallel": "expert_parallel",
        "draft_model": "speculation",
    }

    model: Place | Merge
    """A Hub id, a folder, a GGUF file or `{merge: recipe.yaml}`. On the command line it is MODEL."""
    task: Task | None = None
    revision: Text | None = None
    tokenizer: Place | None = None
    """A separate tokenizer, as a Hub id or a folder."""
    no_weights: bool = False
    model_kwargs: dict[str, Any] = {}
    """As in optimum-benchmark. `trust_remote_code`, `revision` and `dtype` count as those settings."""
    seed: int | None = None
    """The engine's random seed."""
    served_name: Annotated[Text, AfterValidator(_served_name)] | None = None

    engine: EngineName = "auto"
    runtime: RuntimeName = "auto"
    image: Text | None = None

    device: Literal["cpu", "cuda", "rocm"] | None = None
    device_ids: Annotated[str | None, BeforeValidator(_joined)] = None
    gpus: int | str | None = None
    devices: Annotated[list[str] | None, BeforeValidator(as_list)] = None
    """Device nodes for the container. `/dev/kfd` with render nodes chooses AMD GPUs, and overrides `gpus`."""
    host_root: Path = Path("/")
    busy_gpu: Literal["warn", "error"] = "warn"
    check_fit: bool = True

    shm_size: Size | None = None
    """The container's shared memory, such as `16g`."""
    memory_limit: Size | None = None
    """The most RAM that the container may use, such as `64g`."""
    host: Text | None = None
    ports: dict[str, Any] | None = None
    environment: list[str] = Field(default=[], repr=False)
    """Variables for the server: `NAME=value`, or a name whose value is taken from the host."""
    volumes: dict[str, dict[str, str]] = {}
    """A list of `SOURCE:TARGET[:MODE]`, or `{SOURCE: {bind: TARGET, mode: ro}}`."""
    api_key: Annotated[str | Literal[False] | None, BeforeValidator(_key_or_none)] = Field(default=None, repr=False)
    connection_timeout: Seconds = 1200.0
    first_request_timeout: Seconds = 120.0
    """The time allowed for the first real request, once the server is healthy."""

    dtype: Literal["auto", "float16", "bfloat16", "float32"] | None = None
    """The number format: `auto`, `float16`, `bfloat16` or `float32`."""
    pooling: Literal["cls", "mean", "splade", "last-token"] | None = None
    """`cls`, `mean`, `splade` or `last-token`. By default it is the model's own."""
    quantize: Text | None = None
    """The engine's method of quantizing the weights, such as `fp8`."""
    kv_cache_dtype: Text | None = None
    """The number format of the KV cache, such as `fp8`."""
    sharded: bool | None = None
    """Whether to split the model over several GPUs."""
    num_shard: Count | None = None
    """The tensor-parallel size. By default the model is sharded over all the GPUs that the server is given."""
    pipeline_parallel: Count | None = None
    """The number of pipeline stages, each of which takes `num_shard` GPUs."""
    data_parallel: Count | None = None
    """Ranks in one server that each serve their own requests, on `num_shard` GPUs each, and share any experts."""
    expert_parallel: Annotated[bool | Count | None, BeforeValidator(_switch_or_count)] = None
    """Divide whole experts among the server's GPUs: `true` for all of them, or their number."""
    speculation: Annotated[Place | None, BeforeValidator(_speculation)] = None
    """Speculative decoding: `ngram`, `mtp` for the model's own head, or a draft model's path or `ID[@REVISION]`."""
    speculate: Annotated[int, Field(ge=0)] | None = None
    """The tokens that speculation guesses in one step. Alone it means `ngram`, and 0 turns speculation off."""
    cuda_graphs: Annotated[Annotated[str, Field(pattern=r"^\d+(,\d+)*$")] | None, BeforeValidator(_joined)] = None
    """The batch sizes to capture CUDA graphs for, such as `1,2,4`. 0 turns them off."""
    trust_remote_code: bool | None = None
    """Whether the model's own code may run."""
    disable_custom_kernels: bool | None = None
    """TGI's switch of that name."""
    prefix_caching: bool | None = None
    """By default it is on, except in a benchmark whose prompts share no prefixes."""
    gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of each GPU's memory that the engine may take."""
    max_concurrent_requests: Count | None = None
    """The most requests that one server admits; for SGLang, that may wait. llama.cpp gets the router to keep it."""
    max_client_batch_size: Count | None = None
    """The most inputs in one request to TGI, TEI or the built-in server."""
    max_batch_size: Count | None = None
    """The most requests that run together."""
    max_batch_tokens: Count | None = None
    """The most input tokens in one step of the engine."""
    max_input_tokens: Count | None = None
    """The longest prompt, for TGI and the built-in server."""
    max_total_tokens: Count | None = None
    """The longest request with its reply. By default it is the longest that fits."""
    engine_args: dict[str, Any] | list[Annotated[str, BeforeValidator(_text)]] = Field(default={}, repr=False)
    """Any other flags of the engine, as a mapping or a list."""

    replicas: Count = 1
    routing: Literal["auto", "least-busy"] = "auto"
    router_image: Text | None = None
    """The image of the router in front of replicas. By default, the one pinned."""
    kubernetes: KubernetesConfig = Field(default_factory=KubernetesConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)

    @property
    def model_name(self) -> str:
        """The model as the user wrote it."""
        return self.model if isinstance(self.model, str) else f"merge:{self.model.merge}"

    @property
    def speculates(self) -> bool:
        return self.speculate != 0 and bool(self.speculation or self.speculate)

    @property
    def draft_model(self) -> str | None:
        return self.speculation if self.speculates and self.speculation not in SPECULATION_METHODS else None

    @property
    def on_a_cluster(self) -> bool:
        """Whether a scheduler runs the server, and the load beside it."""
        return self.runtime in ("kubernetes", "slurm")

    @property
    def may_have_router(self) -> bool:
        """Whether a launch can put the router in front. On Kubernetes, a Service stands there."""
        return self.runtime != "kubernetes"

    @property
    def replicas_on_host(self) -> int:
        """How many replicas share the GPUs that the settings choose. On Kubernetes they choose those of one pod."""
        return self.replicas if self.may_have_router else 1

    @property
    def remote_code(self) -> bool:
        """Whether the model's own code may run. As in optimum-benchmark, a value in `model_kwargs` wins."""
        return bool(self.model_kwargs.get("trust_remote_code", self.trust_remote_code))

    @field_validator("gpus", mode="before")
    @classmethod
    def _read_gpus(cls, value: object) -> object:
        if isinstance(value, bool) or (isinstance(value, int) and value < 0):
            raise ValueError('expected "all", a count such as 2, or a string of ids such as "0,1"')
        return value if isinstance(value, int) else _joined(value)

    @field_validator("ports", mode="before")
    @classmethod
    def _read_ports(cls, value: object) -> object:
        return {"80/tcp": value} if isinstance(value, int | str) else value

    @field_validator("environment", mode="before")
    @classmethod
    def _read_environment(cls, value: object) -> object:
        if isinstance(value, dict):
            return [name if given is None else f"{name}={given}" for name, given in value.items()]
        return [value] if isinstance(value, str) else value

    @field_validator("volumes", mode="before")
    @classmethod
    def _read_volumes(cls, value: object) -> object:
        """Accept the Docker SDK's mapping or Docker's `SOURCE:TARGET[:MODE]`, and return the mapping."""
        if isinstance(value, str | list):
            parts = [str(entry).split(":") for entry in ([value] if isinstance(value, str) else value)]
            if len({source for source, *_ in parts}) < len(parts):
                raise ValueError("a source is mounted twice; keep one of its targets")
            value = {source: dict(zip(("bind", "mode"), rest, strict=False)) for source, *rest in parts}
        if not isinstance(value, dict):
            return value
        for source, mount in value.items():
            if not isinstance(mount, dict) or not str(mount.get("bind")).startswith("/"):
                raise ValueError(f"{source} needs an absolute path in the container: {{bind: /data, mode: rw}}")
        return {_at_home(str(source)): mount for source, mount in value.items()}

    @field_validator("environment", "volumes", "engine_args", "model_kwargs", mode="before")
    @classmethod
    def _null_is_empty(cls, value: object) -> object:
        return {} if value is None else value

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        """Refuse settings that conflict on every engine. Each engine checks more when it describes the launch."""
        if self.device == "cpu" and (self.device_ids is not None or self.gpus):
            raise ValueError("device is cpu, but GPUs are named too; drop device, or drop device_ids and gpus")
        if self.sharded is False and (self.num_shard or 1) > 1:
            raise ValueError(f"sharded is false but num_shard is {self.num_shard}; drop one of them")
        if self.sharded and self.num_shard == 1:
            raise ValueError("sharded is true but num_shard is 1; drop sharded, or raise num_shard")
        if self.max_input_tokens and self.max_total_tokens and self.max_input_tokens >= self.max_total_tokens:
            raise ValueError("max_input_tokens must be below max_total_tokens, which also counts the reply")
        if self.runtime == "process" and self.image:
            raise ValueError("an image cannot run with runtime process; drop image, or use runtime docker")
        if self.runtime == "slurm" and self.slurm.container == "none" and self.image:
            raise ValueError("an image cannot run with slurm.container none; drop one of them")
        return self


def masked_url(url: str) -> str:
    """The URL with its query masked, since any value there may be a secret. Only an API's version is kept."""
    address, mark, query = url.partition("?")
    private = _private_pairs(url)
    return address + mark + "&".join(MASK if pair in private else pair for pair in query.split("&"))


def _private_pairs(url: str) -> list[str]:
    pairs = url.partition("?")[2].split("&")
    return [pair for pair in pairs if pair and not re.match(r"api[-_]?version=", pair, re.IGNORECASE)]


def _remember_query(url: str) -> None:
    """Mask the query wherever a server quotes it. A plain word in it may be the model's name, so it stays readable."""
    for pair in _private_pairs(url):
        name, _, value = pair.partition("=")
        remember(pair)
        if is_secret_name(name) or name.lower() in ("code", "sig", "signature") or len(value) >= 32:
            remember(value, unquote_plus(value))


class AttachConfig(Section):
    """A server that already runs: at a URL, or under the name that `txi up` gave it."""

    near_names: ClassVar[dict[str, str]] = {"startup_timeout": "connection_timeout"}

    url: str | None = Field(default=None, repr=False)
    name: Text | None = None
    api_key: Annotated[str | None, BeforeValidator(lambda key: _key_or_none(key) or None)] = Field(None, repr=False)
    model: Text | None = None
    task: Task | None = None
    connection_timeout: Seconds | None = None
    """How long to wait for the server to start. None waits only for one that says it is loading."""

    @property
    def model_name(self) -> str:
        """What to call the model before the server has been asked. A query may hold a secret, so it is left out."""
        return self.model or self.name or (self.url or "").partition("?")[0]

    @field_serializer("url", when_used="json-unless-none")
    def _write_url(self, url: str) -> str:
        return masked_url(url)

    @model_validator(mode="before")
    @classmethod
    def _refuse_launch_settings(cls, settings: Any) -> Any:
        if isinstance(settings, dict):
            if idle := sorted((settings.keys() - cls.model_fields.keys()) & ServerConfig.model_fields.keys()):
                raise ValueError(f"a server that already runs cannot be given {', '.join(idle)}; drop that setting")
            if bool(settings.get("url")) == bool(settings.get("name")):
                raise ValueError("give either a url or a name")
        return settings

    @field_validator("url")
    @classmethod
    def _read_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        url = url.strip() if "://" in url else f"http://{url.strip()}"
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ValueError("expected an address like http://127.0.0.1:8080")
        if parts.username or parts.password:
            raise ValueError("a user or password in the URL would reach reports; use api_key or headers")
        if MASK in parts.query:
            raise ValueError("the URL's query was masked when it was saved; give the whole URL again with --url")
        _remember_query(url)
        return url
