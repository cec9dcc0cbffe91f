import json
from types import SimpleNamespace

import pytest

from tests.serving.engines.cases import EMBEDDER, GGUF, LLM, host, planned
from txi_backend.core.types import Demand
from txi_backend.errors import LaunchError
from txi_backend.serving.diagnosis import check_log, diagnose
from txi_backend.serving.instance import Exit
from txi_backend.serving.readiness import died

NOISE = (
    "\x1b[33m WARN\x1b[0m No safetensors weights found for model /m at revision None. Converting.\n"
    "ERROR Could not start ORT backend: Permission denied\n"
    'INFO Args { model_id: "/m", api_key: Some("sesame-1234"), hostname: "out of memory" }\n'
)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("error: unexpected argument '--nope' found", "engine_args"),
        ("CUDA out of memory.\nRuntimeError: Not enough memory to handle 4096 prefill tokens", "warm-up"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "GPU ran out"),
        ("DriverError(CUDA_ERROR_OUT_OF_MEMORY)", "GPU ran out"),
        ("Error: Backend(NotEnoughMemory(8192))", "max_total_tokens"),
        ("Shard process was signaled to shutdown with signal 9", "memory_limit"),
        ("NCCL error: Error while creating shared memory segment /dev/shm/nccl-x", "shm_size"),
        ("Error: 'nvidia-smi' command not found.", "txi doctor"),
        ("Runtime compute cap 90 is not compatible with compile time compute cap 80", "not built for this GPU"),
        ("ValueError: Unsupported model type novel", "novel"),
        ("Error: could not find a pooling configuration", "Set pooling"),
        ("tokenizer.json not found. text-embeddings-inference only supports fast tokenizers", "tokenizer setting"),
        ("OSError: [Errno 98] Address already in use", "port"),
        ("0.00.079.818 E llama_init_from_model: V cache quantization requires flash_attn", "kv_cache_dtype"),
        ("  what():  Unexpected empty grammar stack after accepting piece: . (30)", "Do not send ignore_eos"),
        ("terminate called after throwing an instance of 'std::runtime_error'\n  what():  novel fault", "novel fault"),
        ("  what():  std::bad_alloc", "host ran out of memory"),
        ("RuntimeError: something new", "last error was: RuntimeError: something new"),
    ],
)
def test_the_cause_is_found_among_harmless_lines(line, expected):
    found = diagnose("tgi", 1, False, f"{NOISE}{line}\nError: ShardCannotStart\n")
    assert expected in f"{found.cause} {found.remedy}"


@pytest.mark.parametrize("as_json", [False, True])
def test_source_code_in_a_traceback_is_not_taken_for_the_error(as_json):
    log = (
        '    raise MemoryError("out of memory")\n'
        '│   117 │   │   │   "Only 1 can be set between `dtype` and `quantize` │\n'
        '│ ❱ 1797 │   fail("CUDA out of memory")                               │\n'
        "│ │   trust_remote_code=True                                        │ │\n"
        "SafetensorError: Error while deserializing header: MetadataIncompleteBuffer rank=0"
    )
    log = json.dumps({"message": f"Shard output:\n{log}"}, ensure_ascii=False) if as_json else log
    assert "cut short" in diagnose("tgi", 1, False, log).cause


def test_harmless_lines_alone_name_no_cause():
    assert "no cause" in diagnose("tgi", 1, False, NOISE).cause


def test_137_is_blamed_on_memory_only_when_the_kernel_says_so():
    assert "kernel killed" in diagnose("tei", 137, True, "Address already in use").cause
    assert "by someone or" in diagnose("tei", 137, False, "").cause


def test_a_quoted_line_holds_no_token_even_where_it_is_cut():
    assert "hf_a" not in diagnose("tgi", 1, False, f"error {'x' * 380} hf_{'a' * 34}").cause


@pytest.mark.parametrize(
    ("of", "line"),
    [
        (EMBEDDER, "WARN Could not find a compatible CUDA device on host\nWARN Using CPU instead"),
        (LLM, "WARN Cannot determine GPU compute capability: RuntimeError: Found no NVIDIA driver on your system."),
        (GGUF, "warning: no usable GPU found, --gpu-layers option will be ignored"),
    ],
)
def test_l10_a_silent_cpu_fallback_fails_the_launch_only_if_it_had_a_gpu(of, line):
    with pytest.raises(LaunchError, match="runs on the CPU") as caught:
        check_log(planned(of=of), f"{line}\nReady")
    assert line in caught.value.log
    assert check_log(planned(host(), of), line) == []
    assert check_log(planned(of=of), "Ready") == []


def test_a_slow_path_and_a_cache_that_stayed_on_are_warnings():
    log = "Using attention paged - Prefix caching 1\n" + "WARN Could not import Flash Attention enabled models\n" * 2
    assert [notice.code for notice in check_log(planned(demand=Demand(1)), log)] == [
        "prefix_caching_on",
        "slow_fallback",
    ]


def vllm_log(exception):
    """How vLLM reports a failure of its worker: three tracebacks, of which only the first names the cause."""
    worker = "(Worker pid=31) ERROR 01-02 03:04:05 [multiproc_executor.py:9] "
    frames = ["Traceback (most recent call last):", '  File "/x.py", line 1, in load', '    raise MemoryError("no")']
    lines = [
        "(APIServer pid=1) WARNING 01-02 03:04:01 [utils.py:2] A low limit can give `OSError: Too many open files`.",
        "(EngineCore pid=30) INFO 01-02 03:04:02 [core.py:3] Starting with dtype=auto, trust_remote_code=True",
        *(worker + line for line in [*frames, exception] if exception),
        "(EngineCore pid=30) Exception: WorkerProc initialization failed in the background.",
        *(f"(APIServer pid=1) {line}" for line in frames * 8),
        "(APIServer pid=1) RuntimeError: Engine core initialization failed. Look further up.",
    ]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("exception", "expected"),
    [
        ("KeyError: 'layers.0.novel'", "last error was: KeyError: 'layers.0.novel'"),
        ("RuntimeError: CUDA error: invalid argument", "last error was: RuntimeError: CUDA error"),
        ("safetensors.SafetensorError: Error while deserializing header: short", "cut short"),
        ("ValueError: 2 GiB is needed, larger than the available KV cache memory", "Lower max_total_tokens"),
        ("ValueError: Memory on kv cache allocation is less than requested (20 GiB)", "host has too little free"),
        ("RuntimeError: Insufficient space in /dev/shm for a queue", "shm_size"),
        ("ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (90)", "Lower max_batch_size"),
        ("RuntimeError: cudaGetDeviceCount() gave Error 803: mismatch", "driver is too old"),
        ("  Value error, User-specified max_model_len (9000) is too much", "longer than the model's own"),
        ("  Value error, Model architectures ['Odd'] are not supported for now.", "does not know"),
        ("ValueError: Layer 0 does not dispatch through the Transformers attention", "does not know"),
        ("", "probably killed"),
    ],
)
def test_vllms_own_exception_is_found_behind_its_wrappers(exception, expected):
    found = diagnose("vllm", 1, False, vllm_log(exception))
    assert expected in f"{found.cause} {found.remedy}"
    assert exception.strip() in found.evidence


def test_the_line_with_the_cause_is_shown_above_the_end_of_the_log():
    log = vllm_log("KeyError: 'novel'").encode()
    server = SimpleNamespace(
        lease=SimpleNamespace(engine="vllm", token="0" * 32), is_router=False, title="vllm", logs=lambda **_: [log]
    )
    tail = str(died(server, Exit(1), "at once")).partition("End of the server log:")[2].splitlines()
    assert [line.strip() for line in tail[1:3]] == ["KeyError: 'novel'", "..."]


@pytest.mark.parametrize("exit_code", [137, 0])
@pytest.mark.parametrize(
    ("exception", "expected"),
    [
        ("ValueError: The weights leave no GPU memory for the KV cache.", "Raise gpu_memory_fraction"),
        ("RuntimeError: The memory capacity is unbalanced.", "Pick idle GPUs"),
        ("ValueError: Cannot find model module. 'Odd' is unknown.", "does not know the model's architecture"),
        ("ValueError: Warning: User-specified context_length (9000) is too much.", "Lower max_total_tokens"),
        ("AssertionError: something new", "last error was: AssertionError: something new"),
    ],
)
def test_sglang_killing_itself_is_not_blamed_on_host_memory(exception, expected, exit_code):
    log = f"[t] server_args={{'error': 1}}\n{exception}\n[t] Received sigquit from a child.\n"
    found = diagnose("sglang", exit_code, False, log)
    assert expected in f"{found.cause} {found.remedy}"


@pytest.mark.parametrize(
    ("exit_code", "line"),
    [
        (0, "(EngineCore pid=2) ERROR 01-02 03:04:05 [a.py:1] Worker-0 died unexpectedly (exit code: -9), stopping"),
        (137, "[t] Subprocess scheduler_0 crashed with exit code -9."),
        (1, "EOFError\nRuntimeError: The scheduler died during initialization (exit code: -9)."),
    ],
)
def test_a_killed_worker_is_named_whatever_the_exit_code(exit_code, line):
    assert "worker processes was killed" in diagnose("vllm", exit_code, False, f"{line}\nshut down\n").cause


def test_an_old_exception_that_the_server_survived_is_not_blamed_for_a_stop():
    assert "told to stop" in diagnose("vllm", 0, False, "ValueError: bad request\n" + "POST 200\n" * 20).cause
