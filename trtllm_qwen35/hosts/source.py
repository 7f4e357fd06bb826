"""What the installed TensorRT-LLM is and has."""

import importlib
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterable
from pathlib import Path

HOST = "tensorrt_llm"
AUTODEPLOY = f"{HOST}._torch.auto_deploy"
_NATIVE_SIGNS = ("_torch/models/modeling_qwen3_5.py", "_torch/models/checkpoints/hf/qwen3_5_weight_mapper.py")
_ARGUMENT_FILES = (
    "llmapi/llm_args.py",
    "_torch/auto_deploy/llm_args.py",
    "_torch/auto_deploy/utils/_config.py",
    "commands/serve.py",
)


def host_folder() -> Path | None:
    """Where the host's package is, found without importing it."""
    if HOST in sys.modules:
        locations = getattr(sys.modules[HOST], "__path__", None)
    else:
        spec = importlib.util.find_spec(HOST)
        # A folder of that name with no __init__.py is no installation.
        locations = spec.submodule_search_locations if spec and spec.origin else None
    return Path(next(iter(locations))) if locations else None


def has_file(path: str) -> bool:
    folder = host_folder()
    return folder is not None and (folder / path).is_file()


def host_source(pattern: str) -> str:
    """Returns the text of the host's files that match, or an empty string if there are none."""
    folder = host_folder()
    files = sorted(folder.glob(pattern)) if folder else []
    return "".join(file.read_text(encoding="utf-8") for file in files)


def version_in(file: Path) -> str | None:
    """A package's `__version__`, found without importing it."""
    source = file.read_text(encoding="utf-8") if file.is_file() else ""
    match = re.search(r"""^__version__ = ["']([^"']+)""", source, re.M)
    return match[1] if match else None


def host_version() -> str | None:
    folder = host_folder()
    return version_in(folder / "version.py") if folder else None


def host_mentions(word: str) -> bool:
    """Whether the installed host's arguments may include this one. If not, they certainly don't."""
    source = "".join(map(host_source, _ARGUMENT_FILES))
    return not source or re.search(rf"\b{re.escape(word)}\b", source) is not None


def is_native() -> bool:
    """Whether the host has its own Qwen3.5. Files decide, since late hosts import models lazily."""
    return any(map(has_file, _NATIVE_SIGNS))


def has_autodeploy() -> bool:
    return has_file("_torch/auto_deploy/llm.py")


def missing_symbols(symbols: Iterable[str]) -> list[str]:
    """Returns the symbols that the host lacks. Each is `module:attribute.attribute`, relative to the host."""
    missing = []
    for symbol in symbols:
        try:
            pkgutil.resolve_name(f"{HOST}.{symbol}")
        except (ImportError, AttributeError):
            missing.append(f"{HOST}.{symbol.replace(':', '.')}")
    return missing
