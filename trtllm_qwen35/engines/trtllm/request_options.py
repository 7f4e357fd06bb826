"""The options without which a native host's own server ignores or refuses ordinary request fields."""

from collections.abc import Iterator
from typing import NamedTuple

from ...hosts.capabilities import SINCE
from ...hosts.options.values import SPECULATION, Key
from ...planning.target import Target
from .traits import runs_own_model


class RequestOption(NamedTuple):
    key: Key
    value: object
    reason: str


def _drafts_in_model(target: Target) -> bool:
    return target.options.speculation not in (None, "NGram", "SaveState")


def _has_grammars(target: Target) -> bool:
    return not _drafts_in_model(target) or bool(runs_own_model(target) and target.host.grammars_with_drafts)


def request_options(target: Target) -> Iterator[RequestOption]:
    host = target.host
    if not host.native:
        return
    if _has_grammars(target):
        yield RequestOption(("guided_decoding_backend",), "xgrammar", "or JSON schemas are ignored")
    if not runs_own_model(target):
        return
    if not host.penalties and not _drafts_in_model(target):
        yield RequestOption(("sampler_type",), "TRTLLMSampler", "or penalties and min_p are ignored")
    if host.penalties_with_drafts and _drafts_in_model(target):
        yield RequestOption((SPECULATION, "enable_penalty"), True, "or requests with a penalty are refused")
    if host.generation_config:
        yield RequestOption(("generation_config",), "auto", "or generation_config.json is ignored")


def ignored_fields(target: Target) -> Iterator[str]:
    """Yields what the host's server ignores whatever its options are, with the release that fixes each."""
    if not _has_grammars(target):
        yield f"JSON schemas (until {SINCE['grammars_with_drafts']})"
    if _drafts_in_model(target) and not target.host.penalties_with_drafts:
        yield f"penalties (until {SINCE['penalties_with_drafts']})"
