"""Reads a server's log to tell why it died, or whether a healthy one runs as planned."""

import re
import signal
from dataclasses import dataclass
from typing import NamedTuple

from txi_backend.core.secrets import mask
from txi_backend.core.types import Notice
from txi_backend.errors import Cause, LaunchError
from txi_backend.serving.launch import Launch


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    remedy: str
    evidence: str = ""
    """The line of the log that shows the cause, if there is one."""
    kind: Cause = "unknown"


class _Sign(NamedTuple):
    """A pattern in a log, and what it means. In `cause`, `{line}` is the line that matched."""

    pattern: str
    cause: str
    remedy: str
    kind: Cause = "setup"


_COLOUR = re.compile(r"(\x1b|\\u001b)\[[0-9;]*m")
_LESS_HOST_MEMORY = "Raise memory_limit or free some memory, lower max_batch_tokens, or use a smaller model."
_READ_THE_LOG = "Read the log; `txi plan` shows how the server was started."
_GPU_REMEDY = "Check the driver and the container toolkit with `txi doctor`, or set device to cpu."

# vLLM starts each line with its process, and each line of a logged traceback with the logger's prefix too.
_PREFIX = re.compile(r"^(\([\w:]+ pid=\d+\) )?(ERROR \d\d-\d\d [\d:]+ \[[\w./]+:\d+\] ?)?(\[rank\d+\]: )?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): |Value error, ")
# What a parent process says when it gives up because a child failed. The cause is further up in the log.
_WRAPPER = re.compile(
    r"Engine core initialization failed|WorkerProc initialization failed|EngineDeadError|Executor failed"
    r"|EngineCore encountered|Received sigquit|SIGQUIT received|crashed with exit code|died unexpectedly"
    r"|died during initialization|Worker failed with error"
)
# Lines that look fatal and are not, so they would hide the real cause.
_HARMLESS = re.compile(
    r"WARN|(?<!Error: )[Ww]arning|Could not start ORT backend|Could not download `|Traceback \(most recent"
    r"|Error: (DownloadError|ShardCannotStart|ShardFailed|WebserverFailed)|exiting due to|Ignore import error"
    # Engines list their settings as they start, and vLLM's INFO lines do so too.
    r"|\b(Args|Namespace|ServerArgs) ?[{(]|server_args=|^INFO \d\d-\d\d "
    # A traceback quotes source code, with the messages of errors that did not happen; TGI's also lists variables.
    r"|^raise |^File \"|^│ (│|[❱ ] +\d+ )"
)
_RECENT_LINES = 10

# The first match wins.
_SIGNS = (
    _Sign(
        r"unexpected argument|unrecognized arguments|invalid (value|choice)|^error: invalid argument:|No such option"
        r"|cannot honour|cannot be used (multiple times|with)|error while handling argument|: error: argument",
        "It rejected its arguments: {line}",
        "Check engine_args, and that the image or program is the engine and version that `txi plan` names.",
    ),
    _Sign(r"built-in server needs", "{line}", "Install the `builtin` extra."),
    _Sign(
        r"Not enough memory to handle",
        "The GPU ran out of memory during the warm-up.",
        "Lower max_batch_tokens, or add shards.",
        "memory",
    ),
    _Sign(
        r"NotEnoughMemory\(|larger than the available KV cache|No available memory for the cache blocks",
        "The memory left for the KV cache cannot hold one request of full length.",
        "Lower max_total_tokens, or add shards. If you set gpu_memory_fraction, raise it.",
        "kv_cache",
    ),
    _Sign(
        r"leave no GPU memory for the KV cache|try to increase --mem-fraction-static",
        "The weights leave no memory for the KV cache.",
        "Raise gpu_memory_fraction, add shards, or quantize.",
        "kv_cache",
    ),
    _Sign(
        r"on kv cache allocation is less than requested|CPU memory reserved for it",
        "The host has too little free memory for the KV cache: {line}",
        "Free some memory, or size the cache with gpu_memory_fraction, which on a CPU is a share of the host's memory.",
        "memory",
    ),
    _Sign(
        r"exceeds available Mamba cache",
        "The cache cannot hold the recurrent state of that many requests: {line}",
        "Lower max_batch_size to the number of blocks named. If you set gpu_memory_fraction, raise it.",
        "kv_cache",
    ),
    _Sign(
        r"memory capacity is unbalanced",
        "The GPUs have unequal amounts of free memory, so something else is using one of them.",
        "Pick idle GPUs with --device-ids.",
        "busy_gpu",
    ),
    _Sign(
        r"less than desired GPU memory utilization",
        "Less of the GPU's memory is free than the server wants to take.",
        "Lower gpu_memory_fraction, or pick an idle GPU with --device-ids.",
        "busy_gpu",
    ),
    _Sign(
        r"(CUDA|HIP|ROCm).*out of memory|(CUDA_ERROR|hipError)_?OUT_?OF_?MEMORY|OutOfMemoryError|cudaMalloc failed",
        "The GPU ran out of memory.",
        "Pick an idle GPU, add shards, quantize, or lower max_batch_tokens.",
        "memory",
    ),
    _Sign(
        r"(NCCL|RCCL).*(/dev/shm|shared memory)|Bus error|Insufficient space in /dev/shm",
        "The container has too little shared memory.",
        "Raise shm_size, for example to 16g.",
    ),
    _Sign(
        r"signaled to shutdown with signal 9|bad_alloc|can(no|')t allocate memory|\bMemoryError|out of memory",
        "The host ran out of memory.",
        _LESS_HOST_MEMORY,
        "memory",
    ),
    _Sign(
        r"'nvidia-smi' command not found|no NVIDIA driver|No (CUDA|HIP) GPUs|NotEnoughCUDADevices|libcuda\.so"
        r"|Failed to infer device type|not compiled with CUDA|No GPU devices found|sees no GPU|CUDA is not available",
        "The server does not find the GPUs it needs: {line}",
        _GPU_REMEDY,
    ),
    _Sign(
        r"driver version is insufficient|driver on your system is too old|unsatisfied condition: cuda>="
        r"|Error 80[34]\b|unsupported display driver|CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        "The host's NVIDIA driver is too old for this image, or does not match its CUDA libraries.",
        "Update the driver, or name an image for an older CUDA with --image.",
    ),
    _Sign(
        r"not compatible with compile time compute cap|cuda compute cap .* not supported|no kernel image is available"
        r"|invalid device function|hipErrorNoBinaryForGpu|FlashAttention only supports",
        "The image was not built for this GPU: {line}",
        "Leave image and engine unset so that txi picks them, or name a build for this GPU.",
    ),
    _Sign(r"Only 1 can be set between", "dtype was combined with quantization.", "Drop dtype."),
    _Sign(
        r"V cache quantization requires flash_attn",
        "llama.cpp can quantize its KV cache only with flash attention.",
        "Leave flash attention on, or set kv_cache_dtype to f16.",
    ),
    _Sign(
        r"only supported on Cuda devices in fp16",
        "TEI runs this architecture only in float16, on a GPU with flash attention.",
        "Use compute capability 8.0 or later with dtype float16, or another engine.",
    ),
    _Sign(r"only supported in fp32", "TEI runs this architecture only in float32.", "Set dtype to float32."),
    _Sign(
        r"requires Flash Attention enabled models|is not supported for AutoModel",
        "TGI can shard or quantize this model only with flash attention: {line}",
        "Use one shard and no quantization, a supported GPU, or --engine vllm.",
    ),
    _Sign(
        r"trust_remote_code=True|requires you to execute|contains custom code",
        "The model ships code of its own.",
        "Read that code, and set trust_remote_code if you trust it.",
    ),
    _Sign(
        r"Unsupported model type|Could not determine model type|Model is not supported|unknown model architecture"
        r"|does not recognize this architecture|are not supported for now|Cannot find model module"
        r"|is not supported (in-tree )?anymore|has no SGLang implementation and"
        r"|does not dispatch through the Transformers",
        "This engine does not know the model's architecture: {line}",
        "Try another --engine or a newer --image; set trust_remote_code if the model ships code that you trust.",
    ),
    _Sign(
        r"could not find a pooling configuration|pass --pooling",
        "The model does not say how to pool its tokens, in a way that this engine knows.",
        "Set pooling to what the model was trained with: cls, mean or last-token.",
    ),
    _Sign(
        r"which exceeds `--max-batch-tokens|max_batch_prefill_tokens`? must be",
        "The longest input does not fit one batch.",
        "Raise max_batch_tokens.",
    ),
    _Sign(
        r"User-specified (max_model_len|context_length)",
        "The context length is longer than the model's own: {line}",
        "Lower max_total_tokens, or leave it unset.",
    ),
    _Sign(
        r"ArgumentValidation\(|Argument validation error|greater than the derived",
        "Its settings contradict each other or the model: {line}",
        "Change the setting named; `txi plan` shows the flag that each one becomes.",
    ),
    _Sign(
        r"tokenizer\.json.? not found|Unable to load tokenizer|Can't load tokenizer",
        "The model has no tokenizer that this engine can read.",
        "Name one that has a tokenizer.json with the tokenizer setting.",
    ),
    _Sign(
        r"No local weights found|weights found for model|Weights not found|no file named (pytorch_)?model",
        "The server found no weights that it can read.",
        "Check that the model's top folder holds safetensors files, and that `volumes` does not hide it.",
    ),
    _Sign(
        r"HeaderTooLarge|header too (large|small)|MetadataIncomplete|deserializing header|invalid magic"
        r"|not within the file bounds",
        "A weights file is damaged or cut short.",
        "Download or copy the model again.",
    ),
    _Sign(
        r"config\.json.? not found|Failed to parse .*config\.json|neither a folder nor|failed to open GGUF",
        "The server cannot read the model: {line}",
        "Check the model's files, and that the container engine can see and share their folder.",
    ),
    _Sign(
        r"GatedRepoError|RepositoryNotFoundError|Could not download model artifacts|OfflineModeIsEnabled"
        r"|LocalEntryNotFoundError",
        "The server tried to download something, but txi runs it offline on the model's own files.",
        "If the model needs another repository, add HF_HUB_OFFLINE=0 (and HF_TOKEN, if private) to environment.",
    ),
    _Sign(
        r"Address already in use|AddrInUse|failed to build prometheus recorder|could(n't| not) bind",
        "A port that the server needs is taken.",
        "Pick another with `ports`, or leave that unset.",
        "unknown",
    ),
    _Sign(
        r"No space left on device", "A disk is full.", "Free some space; `txi cache` lists what txi keeps.", "unknown"
    ),
    _Sign(
        r"(/root/\.local/|/\.venv/bin/).*Permission denied|bad interpreter: Permission denied"
        r"|Permission denied.*/root/\.local/",
        "This user may not run the image's Python, which lies under /root: {line}",
        "Use --engine vllm, or an image whose programs every user may run.",
    ),
    _Sign(
        r"Permission denied|Read-only file system",
        "The server may not use a file: {line}",
        "Check the permissions of the model and of `volumes`. With SELinux, label them for containers.",
    ),
    _Sign(
        r"Unexpected empty grammar stack",
        "A request forced a reply past the end of its JSON schema or grammar, which aborts llama.cpp.",
        "Do not send ignore_eos together with a schema, a grammar or tools.",
    ),
    _Sign(
        r"(died unexpectedly|died during initialization|crashed with) \(?exit code:? -9\b",
        "One of its worker processes was killed, by someone or for lack of host memory.",
        f"See `dmesg`. {_LESS_HOST_MEMORY}",
        "unknown",
    ),
    _Sign(
        r"^what\(\): ",
        "It aborted on an error that it does not handle: {line}",
        "Try another version of the engine.",
        "unknown",
    ),
)

_ON_THE_CPU = re.compile(
    r"Using CPU instead|no usable GPU found|failed to initialize (CUDA|ROCm)"
    r"|offloaded 0/\d+ layers|detected platform cpu|device_config=cpu"
    r"|Cannot determine GPU compute capability: .*(no NVIDIA driver|No (CUDA|HIP) GPUs|not compiled with CUDA)"
)


def diagnose(engine: str, exit_code: int | None, oom_killed: bool, log: str) -> Diagnosis:
    """The likely cause of a server's death, and what to do."""
    if oom_killed:
        return Diagnosis("The kernel killed it for using too much host memory.", _LESS_HOST_MEMORY, kind="memory")
    lines = [line for line in _lines(log) if not _HARMLESS.search(line)]
    for pattern, cause, remedy, kind in _SIGNS:
        sign = re.compile(pattern, re.IGNORECASE)
        for line in reversed(lines):
            if found := sign.search(line):
                evidence = _excerpt(line, found.start())
                return Diagnosis(cause.format(line=evidence), remedy, evidence, kind)

    # vLLM exits with 0 when a worker fails, and SGLang kills itself, so the log counts for more than the exit code.
    wrappers = [line for line in lines if _WRAPPER.search(line)]
    own = [line for line in lines if line not in wrappers]
    exceptions = [line for line in own if _EXCEPTION.match(line)]
    by_code = _from_exit_code(engine, exit_code)
    if exceptions and (wrappers or not by_code or exceptions[-1] in _lines(log)[-_RECENT_LINES:]):
        return _quoted(exceptions[-1])
    if wrappers:
        cause = "One of its worker processes ended without an error of its own, so it was probably killed or crashed."
        return Diagnosis(cause, f"See `dmesg`. {_LESS_HOST_MEMORY}", _excerpt(wrappers[0]))
    if by_code:
        return by_code
    errors = [line for line in own if re.search(r"error|panic|fatal", line, re.IGNORECASE)]
    return _quoted(errors[-1]) if errors else Diagnosis("Its log names no cause that txi knows.", _READ_THE_LOG)


def _quoted(line: str) -> Diagnosis:
    return Diagnosis(f"Its last error was: {_excerpt(line)}", _READ_THE_LOG, _excerpt(line))


def check_log(launch: Launch, log: str) -> list[Notice]:
    """Warnings from the log of a server that became healthy. Raises if it has a GPU but fell back to the CPU."""
    notices = []
    for line in _lines(log):
        if launch.placement.vendor and (found := _ON_THE_CPU.search(line)):
            raise LaunchError(
                f"{launch.engine} has a GPU, but runs on the CPU: {_excerpt(line, found.start())}\n  {_GPU_REMEDY}",
                log=mask(log),
                cause="setup",
            )
        if launch.placement.vendor and "Could not import Flash Attention enabled models" in line:
            notices.append(Notice("slow_fallback", "TGI could not load flash attention, and runs a much slower path."))
        if launch.env.get("PREFIX_CACHING") == "0" and re.search(r"- Prefix caching (1|true)", line):
            notices.append(
                Notice("prefix_caching_on", "This build of TGI keeps prefix caching on, though told not to.")
            )
    return list(dict.fromkeys(notices))


def _from_exit_code(engine: str, exit_code: int | None) -> Diagnosis | None:
    if exit_code is None:
        return Diagnosis(
            "It is gone, and left no exit code.", "Check whether `txi down`, a TTL or a clean-up ended it."
        )
    if exit_code in (126, 127):
        return Diagnosis(f"The {engine} program could not be run.", "Check that the image fits --engine.", kind="setup")
    if exit_code == 128 + signal.SIGKILL:
        return Diagnosis("It was killed, by someone or for lack of host memory.", f"See `dmesg`. {_LESS_HOST_MEMORY}")
    if exit_code in (128 + signal.SIGTERM, 128 + signal.SIGINT, 0):
        return Diagnosis(
            "It was told to stop, or ended by itself.",
            f"Check whether something else stopped it, and that the image or program runs {engine}.",
        )
    if exit_code == 128 + signal.SIGILL:
        return Diagnosis(
            "It was built for instructions that this CPU lacks.", "Use another --image or --engine.", kind="setup"
        )
    if exit_code == 128 + signal.SIGSEGV:
        return Diagnosis("It crashed with a segmentation fault.", "Try another version with --image.")
    return None


def _lines(log: str) -> list[str]:
    """The log's lines, masked before anything is cut, since half a secret would no longer be recognized."""
    text = mask(_COLOUR.sub("", log)).replace("\\n", "\n")  # A JSON log holds a whole traceback in one line.
    lines = (_PREFIX.sub("", line, count=1).strip() for line in text.splitlines())
    return [line for line in lines if line]


def _excerpt(line: str, at: int = 0) -> str:
    start = max(0, at - 120)
    return line[start : start + 400]
