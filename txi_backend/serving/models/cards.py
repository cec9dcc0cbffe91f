"""Common GPUs as data, for planning on hardware that is not here and for the bound that bandwidth puts on speed."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache

from txi_backend.errors import InputError
from txi_backend.serving.facts import Gpu, Vendor

_MIB = 2**20
_MOST_GPUS = 64
_BRAND_WORDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "radeon", "oam", "vf"}


@dataclass(frozen=True)
class Card:
    key: str
    """What a user calls it, as in `h100:2`."""
    arch: str
    """The compute capability or the gfx target."""
    memory_mib: int
    """What the driver reports. With error correction, that can be less than the advertised size."""
    bandwidth_gb_s: int
    tflops_16: float
    """The peak of dense 16-bit matrix arithmetic. Makers often quote twice this, with sparsity."""
    tflops_8: float | None
    """The same in FP8, or None if the card has no FP8 arithmetic."""
    names: tuple[str, ...]
    """The names that drivers report for it."""

    @property
    def vendor(self) -> Vendor:
        return "amd" if self.arch.startswith("gfx") else "nvidia"


# docs/servers.md says where these figures come from. An MI250X is two GPUs to its driver, and its row is one of them.
CARDS = (
    Card("t4", "7.5", 15360, 320, 65, None, ("Tesla T4",)),
    Card("l4", "8.9", 23034, 300, 121, 242, ("NVIDIA L4",)),
    Card("a10", "8.6", 23028, 600, 125, None, ("NVIDIA A10",)),
    Card("a10g", "8.6", 23028, 600, 70, None, ("NVIDIA A10G",)),
    Card("rtx3090", "8.6", 24576, 936, 71, None, ("NVIDIA GeForce RTX 3090",)),
    Card("rtx4090", "8.9", 24564, 1008, 165, 330, ("NVIDIA GeForce RTX 4090",)),
    Card("rtx5090", "12.0", 32607, 1792, 209.5, 419, ("NVIDIA GeForce RTX 5090",)),
    Card("a40", "8.6", 46068, 696, 150, None, ("NVIDIA A40",)),
    Card("a6000", "8.6", 49140, 768, 155, None, ("NVIDIA RTX A6000",)),
    Card("l40s", "8.9", 46068, 864, 362, 733, ("NVIDIA L40S",)),
    Card("rtx6000-ada", "8.9", 49140, 960, 364, 728, ("NVIDIA RTX 6000 Ada Generation",)),
    Card("rtx-pro-6000", "12.0", 97887, 1792, 504, 1008, ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition",)),
    Card("rtx-pro-6000-server", "12.0", 97887, 1597, 468, 936, ("NVIDIA RTX PRO 6000 Blackwell Server Edition",)),
    Card("a100-40gb", "8.0", 40960, 1555, 312, None, ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB")),
    Card("a100-pcie", "8.0", 81920, 1935, 312, None, ("NVIDIA A100 80GB PCIe",)),
    Card("a100", "8.0", 81920, 2039, 312, None, ("NVIDIA A100-SXM4-80GB",)),
    Card("h100-pcie", "9.0", 81559, 2000, 756, 1513, ("NVIDIA H100 PCIe",)),
    Card("h100", "9.0", 81559, 3350, 989, 1979, ("NVIDIA H100 80GB HBM3",)),
    Card("h100-nvl", "9.0", 95830, 3900, 835, 1671, ("NVIDIA H100 NVL",)),
    Card("gh200", "9.0", 97871, 4000, 989, 1979, ("NVIDIA GH200 480GB", "NVIDIA GH200 120GB")),
    Card("h200-nvl", "9.0", 143771, 4800, 835, 1671, ("NVIDIA H200 NVL",)),
    Card("h200", "9.0", 143771, 4800, 989, 1979, ("NVIDIA H200",)),
    Card("b200", "10.0", 183359, 8000, 2250, 4500, ("NVIDIA B200",)),
    Card("b300", "10.3", 275040, 8000, 2250, 4500, ("NVIDIA B300 SXM6 AC",)),
    Card("rx7900xtx", "gfx1100", 24560, 960, 123, None, ("Radeon RX 7900 XTX",)),
    Card("mi210", "gfx90a", 65520, 1638, 181, None, ("AMD Instinct MI210",)),
    Card("mi250x", "gfx90a", 65520, 1638, 191.5, None, ("AMD Instinct MI250X", "AMD Instinct MI250X/MI250")),
    Card("mi300x", "gfx942", 196592, 5300, 1307, 2615, ("AMD Instinct MI300X",)),
    Card("mi325x", "gfx942", 262128, 6000, 1307, 2615, ("AMD Instinct MI325X",)),
    Card("mi350x", "gfx950", 294896, 8000, 2300, 4600, ("AMD Instinct MI350X",)),
    Card("mi355x", "gfx950", 294896, 8000, 2500, 5000, ("AMD Instinct MI355X",)),
)
_ALIASES = {"a10080gb": "a100", "h100sxm": "h100", "h10080gb": "h100", "h200sxm": "h200"}


@lru_cache(maxsize=64)
def find_card(name: str, memory_bytes: int | None = None) -> Card | None:
    """Return the card with this key or driver's name, or None if it is not in the table.

    A GPU with much less memory than the card is a partition of it, with only part of its bandwidth, and is not found.
    """
    wanted = _ALIASES.get(_plain(name), _plain(name))
    card = next((card for card in CARDS if wanted in map(_plain, (card.key, *card.names))), None)
    return None if card and memory_bytes and memory_bytes < 0.8 * card.memory_mib * _MIB else card


def assumed_gpus(text: str) -> tuple[Gpu, ...]:
    """Return the idle GPUs that `h100`, `h100:2` or `48g:4` stands for. A size alone means an NVIDIA GPU."""
    name, colon, count = (part.strip() for part in text.partition(":"))
    if colon and not (re.fullmatch(r"[0-9]{1,2}", count) and 1 <= int(count) <= _MOST_GPUS):
        raise InputError(f"{text!r} needs a count from 1 to {_MOST_GPUS} after the colon, as in h100:2.")
    size = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?) ?g(?:i?b)?", name.lower())
    if card := find_card(name):
        gpu = Gpu(0, card.vendor, card.names[0], card.arch, None, None, None, card.memory_mib * _MIB, 0)
    elif size and float(size[1]) >= 1:
        gpu = Gpu(0, "nvidia", "NVIDIA GPU", None, None, None, None, int(float(size[1]) * 1024 * _MIB), 0)
    else:
        keys = [card.key for card in CARDS]
        hint = "".join(f" Did you mean {key}?" for key in get_close_matches(name.lower(), keys, 1))
        raise InputError(
            f"txi does not know the GPU {name!r}.{hint} Give one size, such as 48g, or one card, with any count after "
            f"a colon, as in h100:2. The cards are: {', '.join(keys)}."
        )
    return tuple(
        replace(
            gpu,
            index=index,
            assumed=True,
            render_node=f"/dev/dri/renderD{128 + index}" if gpu.vendor == "amd" else None,
        )
        for index in range(int(count or 1))
    )


def _plain(name: str) -> str:
    return "".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _BRAND_WORDS)
