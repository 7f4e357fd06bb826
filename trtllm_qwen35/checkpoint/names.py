"""One spelling for every tensor and module, whatever prefix it was saved with.

Canonical names start with `model.layers.`, `model.embed_tokens`, `model.norm`, `lm_head`, `visual`
or `mtp`.
"""

import re
from collections.abc import Iterable
from enum import Enum

# Wrappers nest in any order: Transformers 5.5 tripled `language_model`, and torch.compile and
# DistributedDataParallel add their own.
_WRAPPERS = re.compile(r"(?:(?:model|language_model|_orig_mod|module)\.)*")
_OUTSIDE_THE_DECODER = ("lm_head", "visual", "mtp")


class Extra(Enum):
    """The kinds of tensor that the text model does not use. The value matches their canonical names."""

    VISION = re.compile(r"visual\.")
    MTP = re.compile(r"mtp\.")
    ROPE_FREQUENCIES = re.compile(r".*rotary_emb\.(original_)?inv_freq$")
    KV_SCALES = re.compile(r".*\.self_attn\.(k_proj\.|v_proj\.)?[kv]_scale$")
    ATTENTION_CALIBRATION = re.compile(r".*\.self_attn\.([qkv]_proj\.)?(q_scale|[kv]_bias)$")


def canonical(name: str) -> str:
    rest = name[_WRAPPERS.match(name).end() :]  # type: ignore[union-attr]
    return rest if rest.startswith(_OUTSIDE_THE_DECODER) else "model." + rest


def extra_kind(name: str) -> Extra | None:
    return next((kind for kind in Extra if kind.value.match(name)), None)


def pattern_of(name: str) -> str:
    """A module's name without layer and expert numbers, for summaries."""
    return re.sub(r"\.\d+(?=\.|$)", "", name).removeprefix("model.layers.")


def patterns_of(names: Iterable[str]) -> list[str]:
    """Each pattern once, in the order of the names."""
    return list(dict.fromkeys(map(pattern_of, names)))


def standard(name: str, *, nested: bool) -> str:
    """A canonical name as Transformers saves it: `nested` in a multimodal model, or in a text model."""
    if name.startswith("visual"):
        return "model." + name
    return "model.language_model" + name[len("model") :] if nested and name.startswith("model.") else name
