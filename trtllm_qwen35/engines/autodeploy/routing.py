"""Which checkpoints get our model. All others, and whatever a native host has itself, are left alone."""

from pathlib import Path

from ...checkpoint.config import qwen3_5_folder, text_section
from ...checkpoint.files import Json, download_config, find_folder, read_json
from ...hosts.source import has_file, is_native

# A user who names any other factory has their own model.
_STOCK_FACTORIES = (None, "AutoModelForCausalLM", "AutoModelForImageTextToText", "Qwen35ForCausalLM")


def _host_has_it(folder: Path) -> bool:
    """Whether a native host has its own model for this checkpoint.

    A classic host's model doesn't count: it ignores positions and leaves experts unquantized.
    """
    suffix = "_moe" if text_section(read_json(folder / "config.json")).get("num_experts") else ""
    return is_native() and has_file(f"_torch/auto_deploy/models/custom/modeling_qwen3_5{suffix}.py")


def our_folder(options: Json) -> Path | None:
    """Returns the folder of the checkpoint that an `LLM`'s options name, or None if it is not ours to serve.

    The checkpoint is downloaded if need be.
    """
    model = options.get("model") or ""
    if options.get("model_factory") not in _STOCK_FACTORIES:
        return None
    download_config(model, options.get("revision"))
    folder = qwen3_5_folder(model, options.get("revision"))
    return None if folder is None or _host_has_it(folder) else find_folder(model, options.get("revision"))
