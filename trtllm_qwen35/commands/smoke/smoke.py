"""The one public function, which chooses among the tests."""

import math
import os
from pathlib import Path

import torch

from ...checkpoint import Checkpoint, open_checkpoint
from ...checkpoint.files import find_folder
from ...checkpoint.identify import is_adapter, named_base
from ...engines.embedded import DEFAULT_MAX_TOKENS, DEFAULT_PROMPT
from ...findings import Qwen35Error, refusal, stop_on_errors
from ...planning.target import Switches
from . import DEFAULT_LONG_PROMPT, DEFAULT_TIMEOUT, DEFAULT_WAIT, LONGEST_TIMEOUT
from .client import Client
from .export import prove_export
from .merge import prove_merge
from .reply import prove_reply
from .report import SmokeReport
from .server import prove_server


def _require(holds: bool, message: str, fix: str) -> None:
    if not holds:
        raise refusal("option-invalid", message, fix)


def _open_for_scoring(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a checkpoint, refusing only tensors that the reference would leave out. Scores show the rest."""
    checkpoint = open_checkpoint(path)
    stop_on_errors(checkpoint.findings, force=Switches.from_environment().force)
    return checkpoint


def _base_of(adapter: Path) -> Checkpoint:
    fix = "add --base, with the model that the adapter was merged into"
    named = named_base(adapter)
    _require(bool(named), "the adapter doesn't name its base", fix)
    try:
        return _open_for_scoring(named)
    except Qwen35Error as refused:
        message = f"the adapter names {named:.200} as its base, and {refused.findings[0].message}"
        raise refusal("option-invalid", message, fix, adapter) from None


def _prove_against(
    checkpoint: Checkpoint,
    against: Path,
    base: str | os.PathLike[str] | None,
    prompt: str,
    text: Path | None,
    tolerance: float,
) -> SmokeReport:
    if base is None and not is_adapter(against):
        return prove_export(checkpoint, _open_for_scoring(against), prompt, text, tolerance)
    opened = _base_of(against) if base is None else _open_for_scoring(base)
    return prove_merge(checkpoint, against, opened, prompt, text, tolerance)


def smoke(
    path: str | os.PathLike[str],
    prompt: str = DEFAULT_PROMPT,
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    dtype: torch.dtype | str = "auto",
    url: str | None = None,
    against: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    model: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    wait: float = DEFAULT_WAIT,
    long_prompt: int = DEFAULT_LONG_PROMPT,
    parsers: bool = True,
    tolerance: float = 1.0,
    text: str | os.PathLike[str] | None = None,
) -> SmokeReport:
    """Generate a greedy chat reply in `dtype`, on a GPU if there is one. Or, on the CPU:

    - with `url`, test the OpenAI-compatible server there against the checkpoint. `model` is its name for
      the model, `timeout` the seconds that one request may take, and `long_prompt` the longest prompt in
      tokens. `parsers=False` leaves out the chat endpoint. A server that is still starting gets `wait`
      seconds, and 0 fails at once. The report has the speed of one streamed reply.
    - with `against`, test the checkpoint against the unquantized model that it was exported from. `text`
      is a file to score in place of the built-in text. If `against` is a LoRA adapter, the checkpoint is
      tested as its merge into `base`, which by default is the model that the adapter names.

    `tolerance` multiplies the limits of both. Whatever is refused or can't be reached gives a report too,
    with the causes as its findings.
    """
    try:
        _require(max_tokens >= 1, f"max_tokens is {max_tokens}", "pass 1 or more")
        _require(long_prompt >= 0, f"long_prompt is {long_prompt}", "pass 0 or more")
        _require(0 < timeout <= LONGEST_TIMEOUT, f"timeout is {timeout}", "pass seconds, up to a day's")
        _require(0 <= wait <= LONGEST_TIMEOUT, f"wait is {wait}", "pass seconds, from 0 up to a day's")
        _require(0 < tolerance < math.inf, f"tolerance is {tolerance}", "pass a positive number")
        _require(url is None or against is None, "url and against are two tests", "pass one at a time")
        _require(against != "", "against is empty", "pass the base model's folder or Hub id")
        _require(text is None or against is not None, "text is scored only against a base", "pass against")
        _require(base is None or against is not None, "base is only for an adapter", "pass it as against")
        _require(base != "", "base is empty", "pass the base model's folder or Hub id")
        if url is None and against is None:
            return prove_reply(open_checkpoint(path), prompt, max_tokens, dtype)
        checkpoint = _open_for_scoring(path)
        with torch.inference_mode():
            if against is not None:
                file = None if text is None else Path(text)
                return _prove_against(checkpoint, find_folder(against), base, prompt, file, tolerance)
            longest = max(min(long_prompt, checkpoint.config.max_position_embeddings - 32), 0)
            client = Client(url or "", model, timeout, wait)
            return prove_server(
                checkpoint,
                client,
                prompt,
                max_tokens=max_tokens,
                long_prompt=longest,
                parsers=parsers,
                tolerance=tolerance,
            )
    except Qwen35Error as refused:
        return SmokeReport("", refused.findings)
