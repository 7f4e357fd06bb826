"""What an `LLM` that runs our model keeps, on both of the host's backends, and how it reads its tokenizer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.nn import functional

from ....checkpoint.config import qwen3_5_folder
from ....checkpoint.files import is_hub_id, local_folder
from ....checkpoint.generation_config import GenerationConfig, read_generation_config
from ....checkpoint.tokenizer_files import has_tokenizer
from ....hosts.adapters.tokenizer import load_tokenizer
from ....planning.plan import Plan
from ....reuse.turns import Headers
from ....sampling.grammar_checker import GrammarChecker
from ....sampling.vocabulary import VocabularySource, cached_vocabulary
from ..drafting import Drafting, drafting

# A worker's errors reach the front end as text. The front end recognizes two of them by these words.
LOOP_DIED, CONTEXT_LENGTH_IS = "the engine's loop has died", "the context length is"


@dataclass(frozen=True)
class OurModel:
    plan: Plan
    vocabulary: VocabularySource
    generation_config: GenerationConfig
    uses_our_sampler: bool
    """A native host's AutoDeploy, and AutoDeploy's demonstration runtime, keep their own."""

    @classmethod
    def of(cls, plan: Plan, args: Any, uses_our_sampler: bool = True) -> "OurModel":
        checkpoint, named = plan.checkpoint, getattr(args.tokenizer, "tokenizer", args.tokenizer)
        name = getattr(named, "name_or_path", named)
        folder = (isinstance(name, str | Path) and name and local_folder(name)) or checkpoint.folder
        source = VocabularySource(
            str(folder.absolute()),
            checkpoint.config.vocab_size,
            checkpoint.stop_token_ids,
            args.trust_remote_code,
        )
        return cls(plan, source, read_generation_config(checkpoint.folder), uses_our_sampler)

    @property
    def drafts_in_model(self) -> bool:
        return drafting(self.plan) in (Drafting.MTP, Drafting.EAGLE3)

    @functools.cached_property
    def headers(self) -> Headers:
        is_needed = self.plan.reuses_prefixes and has_tokenizer(Path(self.vocabulary.folder))
        return Headers.of(cached_vocabulary(self.vocabulary).encode) if is_needed else Headers()

    @functools.cached_property
    def grammars(self) -> GrammarChecker:
        return GrammarChecker(self.vocabulary)


def our_model(llm: Any) -> OurModel | None:
    return getattr(llm, "_qwen35", None)


def read_tokenizer(original: Callable[..., Any], cls: type, pretrained_model_dir: Any, **kwargs: Any) -> Any:
    folder = qwen3_5_folder(pretrained_model_dir)
    # The Hub cache may hold a model's config alone; the host then downloads the rest.
    if folder is None or (is_hub_id(pretrained_model_dir) and not has_tokenizer(folder)):
        return original(cls, pretrained_model_dir, **kwargs)
    return cls(load_tokenizer(folder, **kwargs))


def require_tokenizer(args: Any, plan: Plan) -> None:
    """Raises if the tokenizer won't load. The host would only warn, look healthy and fail every request."""
    if args.tokenizer is None and not args.skip_tokenizer_init:
        load_tokenizer(plan.checkpoint.folder, trust_remote_code=args.trust_remote_code)


def pad_bias(params: Any, vocab_size: int) -> None:
    """Host fault: it sizes a bias by the tokenizer, and one narrower than the logits ends the server."""
    if params.embedding_bias is None:
        return
    width = params.embedding_bias.shape[-1]
    if width > vocab_size:
        raise ValueError(f"embedding_bias has {width} values, and the model has {vocab_size} tokens")
    params.embedding_bias = functional.pad(params.embedding_bias, (0, vocab_size - width))
