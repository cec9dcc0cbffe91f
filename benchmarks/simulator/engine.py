"""Continuous batching with chunked prefill, a paged KV cache, preemption and prefix caching. It reads no clock."""

import math
import random
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from benchmarks.simulator.settings import Profile, Settings

WORDS = (
    *("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on"),
    *("be", "by", "at", "this", "have", "from", "or", "one", "had", "not", "but", "what", "all"),
)
BLOCK_TOKENS = 16
COUNTERS = (
    "num_preemptions",
    "prefix_cache_hits",
    "prefix_cache_queries",
    "prompt_tokens",
    "generation_tokens",
    "request_success",
)
SPECULATION_COUNTERS = ("spec_decode_num_drafts", "spec_decode_num_accepted_tokens")


class OutOfMemoryError(Exception):
    """One step's activations do not fit beside the weights and the KV cache."""


@dataclass
class Request:
    words: list[str]
    """The prompt, and then the reply so far. A token is a word."""
    max_tokens: int
    on_token: Callable[["Request", list[str]], None]
    """Called after each token, with the likeliest words at that position."""
    generated: int = 0
    computed: int = 0
    """How many of the words have their KV entries."""
    cached: int | None = None
    """How many words the prefix cache held when the request was first admitted."""
    ended: bool = False

    @property
    def prompt_tokens(self) -> int:
        return len(self.words) - self.generated

    @property
    def complete(self) -> bool:
        return self.generated == self.max_tokens


def _block_hashes(words: list[str]) -> Iterator[int]:
    key = 0
    for start in range(0, len(words) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        key = hash((key, *words[start : start + BLOCK_TOKENS]))
        yield key


def _as_launched(settings: Settings) -> tuple[Profile, float]:
    """The shards as one GPU with the chosen kernels, and the share of greedy tokens that those kernels change."""
    profile, shards = settings.profile, settings.tensor_parallel_size
    if settings.enable_expert_parallel:
        raise ValueError("Number of experts in the model must be greater than 0 when expert parallelism is enabled.")
    gain, damage = profile.attention_backends.get(settings.attention_backend or "", (1, 0))
    if settings.aiter:
        gain, damage = gain * profile.aiter_gain, damage + profile.aiter_damage
    speed = profile.speed * gain * profile.shard_gain ** math.log2(shards)
    return replace(profile, memory_gb=profile.memory_gb * shards, speed=speed), damage


class Engine:
    """One data-parallel rank. Add requests to `waiting`. Then call `step`, let its seconds pass, and call `finish`."""

    def __init__(self, settings: Settings) -> None:
        profile, kernel_damage = _as_launched(settings)
        self.profile = profile
        if settings.quantization not in (None, *profile.quantization):
            raise ValueError(f"Unknown quantization method: {settings.quantization}")
        bytes_per_weight, speed, self.damage = profile.quantization.get(settings.quantization or "", (2, 1, 0))
        self.damage += kernel_damage
        self.kv_fp8 = settings.kv_cache_dtype.startswith("fp8")
        self.weight_bytes = profile.billion_parameters * 1e9 * bytes_per_weight
        self.kv_bytes_per_token = profile.kv_bytes_per_token / (2 if self.kv_fp8 else 1)
        self.compute_s_per_token = 2e9 * profile.billion_parameters / (profile.tflops * 1e12 * speed)
        self.max_sequences = settings.max_num_seqs or profile.default_max_num_seqs
        self.max_step_tokens = settings.max_num_batched_tokens or profile.default_max_num_batched_tokens
        self.max_model_len = settings.max_model_len or 8192
        self.spare_bytes = profile.memory_gb * 1e9 * (1 - settings.gpu_memory_utilization)
        self.kv_tokens = int((profile.memory_gb * 1e9 - self.spare_bytes - self.weight_bytes) / self.kv_bytes_per_token)
        if self.max_step_tokens < self.max_sequences:
            raise ValueError("max_num_batched_tokens must be greater than or equal to max_num_seqs")
        if self.kv_tokens < self.max_model_len:
            raise ValueError("No available memory for the cache blocks. Try increasing `gpu_memory_utilization`")
        self.caching = settings.enable_prefix_caching
        self.offloaded_tokens = int(settings.kv_offloading_size * 2**30 / self.kv_bytes_per_token)
        self.guesses = int(settings.speculative_config.get("num_speculative_tokens", 0))
        self.lost_slots = 0
        """Slots that a planted fault never gave back."""
        self.lost_tokens = 0
        """The same for the KV cache. Only its gauge shows them."""
        self.random = random.Random(0)
        self.cached_blocks: OrderedDict[int, None] = OrderedDict()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.counters = dict.fromkeys(COUNTERS + SPECULATION_COUNTERS * bool(self.guesses), 0)

    @property
    def idle(self) -> bool:
        return all(request.ended for request in chain(self.waiting, self.running))

    def step(self) -> tuple[float, list[Request]]:
        """Schedules one forward pass. Returns its seconds, and the requests that get a token from it."""
        self.running = [request for request in self.running if not request.ended]
        held = self._preempt()
        tokens, sequences, ready = 0, 0, []
        while tokens < self.max_step_tokens:
            if sequences == len(self.running):
                if not self._next_fits(held):
                    break
                held += len(self.waiting[0].words)
                self._admit(self.waiting.popleft())
            request = self.running[sequences]
            sequences += 1
            chunk = min(self.max_step_tokens - tokens, len(request.words) - request.computed)
            request.computed += chunk
            tokens += chunk + (self.guesses if request.generated else 0)
            if request.computed == len(request.words):
                ready.append(request)
        while len(self.cached_blocks) * BLOCK_TOKENS > max(self.kv_tokens, self.offloaded_tokens):
            self.cached_blocks.popitem(last=False)
        if tokens * self.profile.activation_mb_per_token * 1e6 > self.spare_bytes:
            raise OutOfMemoryError
        return self._seconds(tokens, sequences, held), ready

    def finish(self, ready: list[Request]) -> None:
        """Gives each of these requests its next token, and any guessed ones that were right."""
        for request in ready:
            for _ in range(self._accepted(request)):
                self._emit(request)
                request.computed += 1
            self._emit(request)

    def _accepted(self, request: Request) -> int:
        if not self.guesses or not request.generated:
            return 0
        most, count = min(self.guesses, request.max_tokens - request.generated - 1), 0
        while count < most and self.random.random() < self.profile.acceptance:
            count += 1
        self.counters["spec_decode_num_drafts"] += 1
        self.counters["spec_decode_num_accepted_tokens"] += count
        return count

    def _emit(self, request: Request) -> None:
        likeliest = self._likeliest(request.words)
        request.words.append(likeliest[0])
        request.generated += 1
        self.counters["generation_tokens"] += 1
        if self.caching and request.generated in (1, request.max_tokens):
            self._cache(request)
        if request.complete:
            request.ended = True
            self.counters["request_success"] += 1
        request.on_token(request, likeliest)

    def _preempt(self) -> int:
        """Sends the newest requests back to the queue until the rest can grow. Returns the KV tokens still held."""
        held = sum(len(request.words) for request in self.running)
        while held + len(self.running) > self.kv_tokens:
            newest = self.running.pop()
            self.waiting.appendleft(newest)
            held -= len(newest.words)
            self.counters["num_preemptions"] += 1
        return held

    def _next_fits(self, held: int) -> bool:
        while self.waiting and self.waiting[0].ended:
            self.waiting.popleft()
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        return held + len(self.waiting[0].words) + len(self.running) < self.kv_tokens

    def _admit(self, request: Request) -> None:
        hits = 0
        if self.caching:
            for key in _block_hashes(request.words[:-1]):
                if key not in self.cached_blocks:
                    break
                hits += BLOCK_TOKENS
        request.computed = hits
        if request.cached is None:
            request.cached = hits
            self.counters["prompt_tokens"] += request.prompt_tokens
            self.counters["prefix_cache_hits"] += hits
            self.counters["prefix_cache_queries"] += request.prompt_tokens if self.caching else 0
        self.running.append(request)

    def _cache(self, request: Request) -> None:
        # In reverse, so that the end of a prompt is evicted before its start.
        for key in reversed(list(_block_hashes(request.words))):
            self.cached_blocks[key] = None
            self.cached_blocks.move_to_end(key)

    def _seconds(self, tokens: int, sequences: int, held: int) -> float:
        """The weights are bound by bandwidth or by compute, whichever is slower. The KV cache is read on top."""
        profile = self.profile
        s_per_byte = 1 / (profile.bandwidth_gb_s * 1e9)
        weights_s = max(self.weight_bytes * s_per_byte, tokens * self.compute_s_per_token)
        attention_s = held * self.kv_bytes_per_token * s_per_byte
        return (weights_s + attention_s + profile.step_ms / 1e3 + sequences * profile.sequence_us / 1e6) / profile.speed

    def _likeliest(self, words: list[str]) -> list[str]:
        """The five likeliest next words, which follow from the last three. Damage swaps the first two."""
        key = zlib.crc32(" ".join(words[-3:]).encode())
        ranked = [WORDS[(key + 7 * rank) % len(WORDS)] for rank in range(5)]
        damage = self.damage
        if self.kv_fp8:
            is_long = len(words) >= self.profile.long_from_tokens
            damage += self.profile.kv_fp8_long_damage if is_long else self.profile.kv_fp8_damage
        if damage and zlib.crc32(f"{key} {len(words)}".encode()) / 2**32 < damage:
            ranked[:2] = ranked[1], ranked[0]
        return ranked
