"""A view of a checkpoint that asks for no FP8 KV cache. A native host has no option that overrides one."""

import json
from pathlib import Path
from typing import Any

from ...checkpoint import metadata
from ...checkpoint.cache import cache_home, digest, locked
from ...checkpoint.destination import staged
from ...checkpoint.files import folder_stamp, read_json
from ...findings import logger, printable
from ...planning.plan import Plan
from ..trtllm.traits import runs_own_model

_KV_CACHE_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme")
_DECLARING_FILES = ("config.json", metadata.FILE)


def needs_view(plan: Plan) -> bool:
    declares_fp8 = plan.checkpoint.metadata.kv_cache == "FP8"
    return runs_own_model(plan.target) and declares_fp8 and not plan.fp8_kv_cache


def _without_kv_cache(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {key: _without_kv_cache(value) for key, value in content.items() if key not in _KV_CACHE_KEYS}


def cached_view(folder: Path, name: str) -> Path:
    """Links every file but the two that declare the cache. The host names its model after `name`."""
    folder = folder.resolve()
    view = cache_home("views", folder) / digest(folder_stamp(folder)) / name
    with locked(view.parents[1]):
        if not view.is_dir():
            with staged(view, 0) as staging:
                for file in folder.iterdir():
                    if file.name in _DECLARING_FILES:
                        content = json.dumps(_without_kv_cache(read_json(file)), indent=2)
                        (staging / file.name).write_text(content)
                    else:
                        (staging / file.name).symlink_to(file)
    logger.info("serving %s, which links to the weights and asks for a 16-bit KV cache", printable(str(view)))
    return view
