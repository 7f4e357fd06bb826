"""GPUs by the names that people use."""

import difflib
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..findings import refusal

OLDEST_SM = 80
"""TensorRT-LLM's minimum compute capability. Older GPUs also have no BF16."""
FP8_SM, NVFP4_SM = 89, 100
"""The first compute capability with tensor cores for each format."""


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    """Compute capability: 120 for 12.0."""
    memory_bytes: int

    @property
    def shares_memory(self) -> bool:
        """Whether it shares the system's memory, as DGX Spark and Jetson boards do."""
        return self.sm in (87, 110, 121)

    @property
    def system_bytes(self) -> int:
        """The memory that a recipe leaves to the system, where the GPU shares the system's memory."""
        return min(16 << 30, self.memory_bytes // 4)

    @property
    def bandwidth(self) -> float | None:
        """The memory bandwidth in bytes a second, if this is a card that we know."""
        card = _card(self.name)
        return card.gigabytes_a_second * 1e9 if card else None


class _Card(NamedTuple):
    name: str
    sm: int
    gibibytes: float
    """What the driver reports, which is less than the label on some cards."""
    gigabytes_a_second: int
    """The bandwidth in the maker's specification."""


_CARDS = {
    "b300": _Card("B300", 103, 268, 8000),
    "gb300": _Card("GB300", 103, 277, 8000),
    "b200": _Card("B200", 100, 178, 8000),
    "gb200": _Card("GB200", 100, 184, 8000),
    "dgxspark": _Card("DGX Spark", 121, 119, 273),
    "gb10": _Card("GB10", 121, 119, 273),
    "rtxpro6000": _Card("RTX PRO 6000", 120, 95, 1792),
    "rtxpro5000": _Card("RTX PRO 5000", 120, 47.7, 1344),
    "rtx5090": _Card("RTX 5090", 120, 31.8, 1792),
    "rtx5080": _Card("RTX 5080", 120, 15.9, 960),
    "rtx5070ti": _Card("RTX 5070 Ti", 120, 15.9, 896),
    "rtx5070": _Card("RTX 5070", 120, 11.9, 672),
    "rtx5060ti": _Card("RTX 5060 Ti 16GB", 120, 15.9, 448),
    "rtx5060ti8gb": _Card("RTX 5060 Ti 8GB", 120, 7.9, 448),
    "rtx5060": _Card("RTX 5060", 120, 7.9, 448),
    "h200": _Card("H200", 90, 140, 4800),
    "gh200": _Card("GH200", 90, 95, 4000),
    "h100": _Card("H100", 90, 79.6, 3350),
    "h100nvl": _Card("H100 NVL", 90, 93.5, 3900),
    "h100pcie": _Card("H100 PCIe", 90, 79.6, 2000),
    "h20": _Card("H20", 90, 95, 4000),
    "l40s": _Card("L40S", 89, 45, 864),
    "l40": _Card("L40", 89, 45, 864),
    "l20": _Card("L20", 89, 45, 864),
    "l4": _Card("L4", 89, 22.4, 300),
    "rtx6000ada": _Card("RTX 6000 Ada", 89, 47.9, 960),
    "rtx4090": _Card("RTX 4090", 89, 23.9, 1008),
    "rtx4080super": _Card("RTX 4080 SUPER", 89, 15.9, 736),
    "rtx4080": _Card("RTX 4080", 89, 15.9, 717),
    "rtx4070tisuper": _Card("RTX 4070 Ti SUPER", 89, 15.9, 672),
    "rtx4070ti": _Card("RTX 4070 Ti", 89, 11.9, 504),
    "rtx4070super": _Card("RTX 4070 SUPER", 89, 11.9, 504),
    "rtx4070": _Card("RTX 4070", 89, 11.9, 504),
    "rtx4060ti": _Card("RTX 4060 Ti 16GB", 89, 15.9, 288),
    "rtx4060ti8gb": _Card("RTX 4060 Ti 8GB", 89, 7.9, 288),
    "rtx4060": _Card("RTX 4060", 89, 7.9, 272),
    "a100": _Card("A100 80GB", 80, 80, 2039),
    "a10040gb": _Card("A100 40GB", 80, 40, 1555),
    "a100pcie": _Card("A100 80GB PCIe", 80, 80, 1935),
    "a10": _Card("A10", 86, 22.4, 600),
    "a10g": _Card("A10G", 86, 22.4, 600),
    "a40": _Card("A40", 86, 45, 696),
    "rtxa6000": _Card("RTX A6000", 86, 47.9, 768),
    "rtxa5000": _Card("RTX A5000", 86, 23.9, 768),
    "rtxa4000": _Card("RTX A4000", 86, 15.9, 448),
    "rtx3090ti": _Card("RTX 3090 Ti", 86, 23.9, 1008),
    "rtx3090": _Card("RTX 3090", 86, 24, 936),
    "rtx3080ti": _Card("RTX 3080 Ti", 86, 12, 912),
    "rtx3080": _Card("RTX 3080", 86, 10, 760),
    "rtx3070": _Card("RTX 3070", 86, 8, 448),
    "rtx3060ti": _Card("RTX 3060 Ti", 86, 8, 448),
    "rtx3060": _Card("RTX 3060", 86, 12, 360),
    "t4": _Card("T4", 75, 15, 320),
    "rtx2080ti": _Card("RTX 2080 Ti", 75, 11, 616),
    "v100": _Card("V100 32GB", 70, 32, 900),
    "v10016gb": _Card("V100 16GB", 70, 16, 900),
    "p40": _Card("P40", 61, 22.5, 346),
    "gtx1080ti": _Card("GTX 1080 Ti", 61, 11, 484),
}
# These words leave the card the same. Others, such as Laptop, Ti or 3g.40gb, name one with another memory.
_SAME_CARD = re.compile(
    r"80gb|480gb|hbm\w*|sxm\d?|pcie|nvl|blackwell|workstation|server|edition|generation|max|q|ac"
)
_SPELLED_OUT = re.compile(r"sm_?(\d{2,3}):(\d{1,5}(?:\.\d+)?)\s*(?:gi?b?)?")


def _key(text: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\W_]", "", text.lower())[:40]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()[:200])) - {"nvidia", "geforce", "tesla"}


def _card(text: str) -> _Card | None:
    """Finds a card by name. A driver's name has extra words, so the label with the most matches wins."""
    key, by_label = _key(text), {_key(card.name): card for card in _CARDS.values()}
    if card := _CARDS.get(key) or _CARDS.get(f"rtx{key}") or by_label.get(key):
        return card
    words = _words(text)
    named = [card for card in _CARDS.values() if _words(card.name) <= words]
    card = max(named, key=lambda card: len(_words(card.name)), default=None)
    return card if card and all(map(_SAME_CARD.fullmatch, words - _words(card.name))) else None


def parse_gpu(text: str) -> Gpu:
    """Parses a name such as `rtx5090` or `NVIDIA GeForce RTX 5090`, or a spec such as `sm120:32GiB`."""
    if match := _SPELLED_OUT.fullmatch(text.strip().lower()):
        return Gpu(text.strip(), int(match[1]), int(float(match[2]) * 2**30))
    if card := _card(text):
        return Gpu(card.name, card.sm, int(card.gibibytes * 2**30))
    names = ", ".join(difflib.get_close_matches(_key(text), _CARDS) or ("rtx5090", "b200", "h100"))
    fix = f"use a name such as {names}, or compute capability and memory, such as sm120:32GiB"
    raise refusal("option-invalid", f"the GPU {text!r:.80} is not known", fix)
