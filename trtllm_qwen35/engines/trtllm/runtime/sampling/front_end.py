"""Moves a request's settings from its `SamplingParams` to an attachment, in the `LLM`'s process."""

import copy
import json
import math
import secrets
from collections.abc import Callable
from typing import Any

from .....checkpoint.files import Json
from .....findings import refusal
from .....sampling.json_schema import json_format
from .....sampling.settings import SETTINGS_WITH_DEFAULTS, Grammar, Sampling
from ..llm_api import OurModel, our_model, pad_bias
from .attachment import Attachment, split_processors

_NOT_SUPPORTED = ("no_repeat_ngram_size", "top_p_decay", "bad")
# The host does these outside the model's step, after MTP and EAGLE3 have chosen their tokens.
_NOT_WITH_DRAFTS = (
    "prompt_logprobs",
    "return_context_logits",
    "return_generation_logits",
    "logits_processor",
)
_MOST_LOGPROBS = 100
_BANNED = -1e30
_RANGES = {
    "repetition_penalty": (math.ulp(0), math.inf),
    "min_p": (0, 1),
    "logprobs": (0, _MOST_LOGPROBS),
    **dict.fromkeys(("temperature", "top_p", "min_tokens", "prompt_ignore_length"), (0, math.inf)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-1e6, 1e6)),
}


def _refuse_what_we_lack(params: Any, model: OurModel) -> None:
    for name in _NOT_SUPPORTED:
        if getattr(params, name, None):
            raise ValueError(f"{name} is not supported for Qwen3.5; leave it out")
    if getattr(params, "logprobs_mode", "raw") != "raw":
        raise ValueError("logprobs_mode must be raw: log-probabilities are the model's own")
    for name, (least, most) in _RANGES.items():
        if (value := getattr(params, name, None)) is not None and not least <= value <= most:
            raise ValueError(f"{name} is {value}, and must be from {least} to {most}")
    if "" in ([params.stop] if isinstance(params.stop, str) else params.stop or ()):
        raise ValueError("stop has an empty string; leave it out")  # Host fault: it would end the loop.
    for name in _NOT_WITH_DRAFTS if model.drafts_in_model else ():
        if getattr(params, name, None):
            message = f"{name} is not available with MTP or EAGLE3 speculation"
            fix = f"leave {name} out, or serve with decoding_type: NGram or without speculative_config"
            raise refusal("speculation-unsupported", message, fix)


def _logit_bias(params: Any) -> dict[int, float]:
    bias = {}
    if params.embedding_bias is not None:
        values = params.embedding_bias.flatten().float().clamp(_BANNED, -_BANNED)
        (tokens,) = values.nonzero(as_tuple=True)
        bias = dict(zip(tokens.tolist(), values[tokens].tolist(), strict=True))
    return bias | dict.fromkeys(params.bad_token_ids or (), _BANNED)


def _grammar_format(guide: Any) -> Json | None:
    if guide.json_object:
        return json_format({"type": "object"})
    if (schema := guide.json) is not None:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        return json_format(json.loads(schema) if isinstance(schema, str) else schema)
    if guide.regex is not None:
        return {"type": "regex", "pattern": guide.regex}
    if guide.grammar is not None:
        return {"type": "grammar", "grammar": guide.grammar}
    return json.loads(guide.structural_tag)["format"] if guide.structural_tag else None


def _stop_tokens(params: Any) -> tuple[int, ...]:
    """An `end_id` of -1 is the host's way to say that there is none, as `trtllm-bench` does."""
    ends = () if params.end_id == -1 else (params.end_id,)
    return () if params.ignore_eos else (*ends, *(params.stop_token_ids or ()))


def _sampling_of(params: Any, model: OurModel, grammar: Grammar | None) -> Sampling:
    given = {
        name: getattr(params, name) for name in SETTINGS_WITH_DEFAULTS if getattr(params, name) is not None
    }
    settings = model.generation_config.sampling | given
    if not settings.keys() & {"temperature", "top_k", "top_p"}:  # The host takes such a request for greedy.
        settings["temperature"] = 0.0
    sampling = Sampling(
        **settings,
        prompt_ignore_length=getattr(params, "prompt_ignore_length", None) or 0,
        logit_bias=_logit_bias(params),
        seed=secrets.randbits(64) if params.seed is None else params.seed,
        stop_tokens=_stop_tokens(params),
        min_tokens=params.min_tokens or 0,
        logprobs=0 if params.logprobs is None and params._return_log_probs else params.logprobs,
        grammar=grammar,
    )
    size = model.vocabulary.size
    for name, tokens in (("the bias", sampling.logit_bias), ("the stop tokens", sampling.stop_tokens)):
        if unknown := [token for token in tokens if not 0 <= token < size]:
            raise ValueError(f"token {unknown[0]}, in {name}, is not among the model's {size}")
    return sampling


def attach(params: Any, sampling: Sampling, model: OurModel) -> None:
    """Moves the sampling settings into an attachment, so that the host sees a greedy request."""
    for name in (*SETTINGS_WITH_DEFAULTS, "embedding_bias", "min_tokens", "bad_token_ids"):
        setattr(params, name, None)
    params.seed = sampling.seed % 2**63
    params.logprobs = None if sampling.logprobs is None else 1  # With this the host makes room for ours.
    _, others = split_processors(params.logits_processor)
    params.logits_processor = [*others, Attachment(sampling, model.vocabulary, model.headers)]


def _add_stop_tokens(params: Any, model: OurModel) -> None:
    """The host stops on the tokenizer's token alone, and fine-tunes often end with another."""
    given = params.stop_token_ids or []
    more = [token for token in model.vocabulary.stop_tokens if token != params.end_id and token not in given]
    if more:
        params.stop_token_ids = [*given, *more]


def prepare_sampling(original: Callable[..., Any], llm: Any, sampling_params: Any = None) -> Any:
    """Wraps `_prepare_sampling_params`, and skips parameters that already have an attachment.

    Our routes attach their own settings, and later hosts call this method twice.
    """
    model = our_model(llm)
    if model is None or split_processors(getattr(sampling_params, "logits_processor", None))[0]:
        return original(llm, sampling_params)
    chose_the_end = getattr(sampling_params, "end_id", None) is not None
    params = original(llm, copy.copy(sampling_params))  # The caller may use its object again.
    # AutoDeploy's method is the base class's, wrapped again.
    if split_processors(params.logits_processor)[0]:
        return params
    if not chose_the_end and not params.ignore_eos:
        _add_stop_tokens(params, model)
    if model.uses_our_sampler:
        _refuse_what_we_lack(params, model)
        grammar = None
        if params.guided_decoding is not None and llm.args.guided_decoding_backend is None:
            format_, params.guided_decoding = _grammar_format(params.guided_decoding), None
            grammar = model.grammars.checked(format_) if format_ else None
        attach(params, _sampling_of(params, model, grammar), model)
    else:
        pad_bias(params, model.vocabulary.size)
    return params
