"""Faults that can be planted in the simulator, for `txi stress` to find. The README says what each does."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

KNOWN = (
    *("refuses_long", "cuts_long", "takes_too_long", "crashes_on_long", "hangs_on_long"),
    *("crashes_on_two_long", "turns_long_away"),
    *("stays_slow", "recovers_late", "crashes_in_spike", "cuts_in_spike", "hangs"),
    *("ignores_hang_ups", "leaks_slots", "keeps_blocks", "no_metrics", "caps_replies"),
    *("ignores_unstreamed", "ignores_queued", "drops_unstreamed_at_stop", "drops_queued_at_stop"),
    *("has_quota", "caps_connections", "caps_unstreamed", "notices_late", "gateway_leaks_slots", "breaks_for_good"),
    *("leaks_memory", "child_leaks_memory", "fills_cache", "slows_down"),
    *("leaks_in_steps", "leaks_blocks", "tail_grows"),
    *("cuts_at_stop", "ends_early_at_stop", "ignores_sigterm", "fails_with_peer"),
)
_CHILD = "import sys\nkept = []\nfor line in sys.stdin: kept.append(b'x' * int(line))"


class Faults:
    """`faults` gives each fault its size, which some ignore."""

    def __init__(self, faults: dict[str, float]) -> None:
        if unknown := faults.keys() - set(KNOWN):
            raise ValueError(f"Unknown faults: {', '.join(unknown)}")
        self.sizes, self.hangs, self.has_lost_peer = faults, False, False
        self._requests, self._slow_until = 0, 0.0
        self._kept: dict[object, bytes] = {}
        self.hang_ups, self._is_broken = 0, False
        self._in_quota: list[float] = []
        self._child = None
        if "child_leaks_memory" in faults:
            self._child = subprocess.Popen([sys.executable, "-c", _CHILD], stdin=subprocess.PIPE, bufsize=0)

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    @property
    def slowdown(self) -> float:
        return (1 + self.sizes.get("slows_down", 0) * self._requests) * (
            8 if time.monotonic() < self._slow_until else 1
        )

    @property
    def delay_s(self) -> float:
        """How long the latest request is held up."""
        return self.sizes.get("tail_grows", 0) * self._requests * (self._requests % 4 == 0)

    def gateway_refusal(self, others: int, unstreamed_tokens: int) -> tuple[int, str, str] | None:
        """What a gateway in front of the engine would answer in its place."""
        self._is_broken |= others >= self.sizes.get("breaks_for_good", 1e9)
        if self._is_broken:
            return 500, "InternalServerError", "The engine is dead."
        if others + self.hang_ups >= self.sizes.get("gateway_leaks_slots", 1e9):
            return 429, "TooManyRequests", "Too many concurrent requests."
        if others >= self.sizes.get("caps_connections", 1e9):
            return 502, "BadGateway", "No connection to the engine is free."
        if unstreamed_tokens > self.sizes.get("caps_unstreamed", 1e9):
            return 400, "BadRequestError", "So long a reply must be streamed."
        if "has_quota" in self:
            self._in_quota = [at for at in self._in_quota if at > time.monotonic() - 60]
            if len(self._in_quota) >= self.sizes["has_quota"]:
                return 429, "rate_limit", "This minute's requests are used up."
            self._in_quota.append(time.monotonic())
        return None

    def reply_tokens(self, asked: int, others: int) -> int:
        return (
            1
            if others >= self.sizes.get("cuts_in_spike", 1e9)
            else int(min(asked, self.sizes.get("caps_replies", asked)))
        )

    def admit(self, words: list[str], is_long: bool, others: int, long_others: int) -> None:
        """Do what a new request sets off, while so many others are open."""
        sizes = self.sizes
        self._requests += 1
        fatal = (others and "crashes_on_long" in sizes) or (long_others and "crashes_on_two_long" in sizes)
        if (is_long and fatal) or others >= sizes.get("crashes_in_spike", 1e9):
            print("torch.OutOfMemoryError: CUDA out of memory.", flush=True)
            os._exit(1)
        self.hangs |= bool(is_long and others and "hangs_on_long" in sizes) or self._requests > sizes.get("hangs", 1e18)
        for name, seconds in (("stays_slow", 1e9), ("recovers_late", 90)):
            if others >= sizes.get(name, 1e9):
                self._slow_until = time.monotonic() + seconds
        keys = {"leaks_memory": self._requests, "fills_cache": hash(tuple(words))}
        for name, key in (keys | {"leaks_in_steps": time.monotonic() // 15}).items():
            if name in sizes and key not in self._kept:
                self._kept[key] = b"x" * int(sizes[name])
        if self._child and self._child.stdin:
            self._child.stdin.write(b"%d\n" % sizes["child_leaks_memory"])

    async def watch_peer(self) -> None:
        """Two replicas with one parent hold a connection to each other, and each notices when it breaks."""

        async def watch(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError):
                await reader.read()
            self.has_lost_peer = True
            writer.close()

        if "fails_with_peer" in self:
            name = f"\0txi-simulator-{os.getppid()}"
            try:
                await (await asyncio.start_unix_server(watch, name)).serve_forever()
            except OSError:
                await asyncio.sleep(0.2)
                await watch(*await asyncio.open_unix_connection(name))
