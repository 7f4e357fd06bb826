"""Wrappers for the parts of the host's `LLM` that its backends share: tokenizer and sampling."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import functional

from ..checkpoint.config import qwen3_5_folder
from ..checkpoint.files import is_hub_id
from ..checkpoint.tokenizer_files import has_tokenizer
from ..findings import refusal
from ..hosts.adapters.tokenizer import load_tokenizer
from ..planning.plan import Plan
from ..planning.speculation import Drafting, drafting

# What the host's usual sampler does, by the names that requests have for it. With MTP and EAGLE3 the host
# ignores these, or ends the server.
_NEED_THE_USUAL_SAMPLER = {
    "logprobs": "logprobs",
    "_return_log_probs": "logprobs",
    "prompt_logprobs": "prompt_logprobs",
    "return_context_logits": "return_context_logits",
    "return_generation_logits": "return_generation_logits",
    "embedding_bias": "logit_bias",
    "min_tokens": "min_tokens",
    "logits_processor": "logits_processor",
}


class Tokens(NamedTuple):
    """Kept on an `LLM` of ours."""

    vocab_size: int
    stop_ids: tuple[int, ...] = ()
    drafting: Drafting | None = None

    @classmethod
    def of(cls, plan: Plan) -> "Tokens":
        return cls(plan.checkpoint.config.vocab_size, plan.checkpoint.stop_token_ids, drafting(plan))


def read_tokenizer(original: Callable[..., Any], cls: type, pretrained_model_dir: Any, **kwargs: Any) -> Any:
    folder = qwen3_5_folder(pretrained_model_dir)
    # The Hub cache may hold a model's config alone; the host then downloads the rest.
    if folder is None or (is_hub_id(pretrained_model_dir) and not has_tokenizer(folder)):
        return original(cls, pretrained_model_dir, **kwargs)
    return cls(load_tokenizer(folder, **kwargs))


def set_up_tokens(llm: Any, plan: Plan) -> None:
    """Give an `LLM` the checkpoint's stop tokens, and make sure that it will have a tokenizer."""
    llm._qwen35_tokens = Tokens.of(plan)
    if llm.args.tokenizer is None and not llm.args.skip_tokenizer_init:
        # Left to itself, the host only warns, reports itself healthy and fails every request.
        load_tokenizer(plan.checkpoint.folder, trust_remote_code=llm.args.trust_remote_code)


def _add_stop_tokens(params: Any, stop_ids: tuple[int, ...]) -> None:
    """The host stops on the tokenizer's token alone, and fine-tunes often end with another."""
    given = params.stop_token_ids or []
    if more := [token for token in stop_ids if token != params.end_id and token not in given]:
        params.stop_token_ids = [*given, *more]


def pad_bias(params: Any, vocab_size: int) -> None:
    """Host fault: it sizes a bias by the tokenizer, and one narrower than the logits ends the server."""
    if params.embedding_bias is None:
        return
    width = params.embedding_bias.shape[-1]
    if width > vocab_size:
        raise ValueError(f"embedding_bias has {width} values, and the model has {vocab_size} tokens")
    params.embedding_bias = functional.pad(params.embedding_bias, (0, vocab_size - width))


def _refuse_what_drafting_lacks(params: Any, method: Drafting) -> None:
    for field, name in _NEED_THE_USUAL_SAMPLER.items():
        value = getattr(params, field, None)
        unset = value is None or value is False or (field == "min_tokens" and value <= 1)
        if not unset:
            message = f"{name} is not available with {method.value} speculation"
            fix = f"leave {name} out, or serve with decoding_type: NGram or without speculative_config"
            raise refusal("speculation-unsupported", message, fix)


def adjust_sampling(original: Callable[..., Any], llm: Any, sampling_params: Any = None) -> Any:
    caller_chose = getattr(sampling_params, "end_id", None) is not None
    params = original(llm, sampling_params)
    if tokens := getattr(llm, "_qwen35_tokens", None):
        if tokens.drafting in (Drafting.MTP, Drafting.EAGLE3):
            _refuse_what_drafting_lacks(params, tokens.drafting)
        if not caller_chose and not params.ignore_eos:
            _add_stop_tokens(params, tokens.stop_ids)
        pad_bias(params, tokens.vocab_size)
        # Host fault: on AutoDeploy its server asks for log-probabilities with a flag that the worker ignores.
        if getattr(params, "_return_log_probs", False) and params.logprobs is None:
            params.logprobs = 1
    return params
