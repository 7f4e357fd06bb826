"""The model with its vision tower, which takes the text model's place when the vision switch is on."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from tensorrt_llm._torch.modules.rotary_embedding import MRotaryEmbedding

from ....checkpoint.files import Json
from ....findings import refusal
from ....layers.media import continued
from ....layers.tower import embed_media, load_tower, tower_of
from ...trtllm.runtime.front_end import current_device
from .input_processor import MEDIA
from .layers import Attention
from .model import Qwen35ForCausalLM
from .steps import Step, listen, upload

Placed = tuple[torch.Tensor, torch.Tensor]
"""Rows of a step, and the embeddings that belong there."""


class InterleavedRope(MRotaryEmbedding):
    """Qwen3.5's mRoPE, whose axes take turns by frequency. 1.2.0rc1 gives each axis one contiguous run."""

    def __init__(self, plain: Any, axes: Sequence[int]) -> None:
        sections = [axes.count(axis) for axis in range(3)]
        super().__init__(plain.rope_params, head_dim=plain.head_dim, mrope_section=sections)
        self.axes = torch.tensor(axes, device=self.rotary_cos_sin.device)

    def get_cos_sin(self, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        by_frequency = position_ids[self.axes, 0].T.long()
        return tuple(table.gather(0, by_frequency)[None] for table in self.rotary_cos_sin.unbind(1))


def _offsets(request: Any, length: int, is_prompt: bool) -> torch.Tensor:
    """Returns `[length, 3]`: each token's three mRoPE positions minus its index."""
    mrope = (request.py_multimodal_data or {}).get("mrope_config")
    if mrope is None:
        return torch.zeros(length, 3, dtype=torch.int32)
    if not is_prompt:
        return mrope["mrope_position_deltas"].expand(length, 3)
    # A request that was paused comes back with a longer prompt than it has positions for.
    begin, end = request.context_current_position, request.context_current_position + length
    positions = continued(mrope["mrope_position_ids"], end)[:, 0, begin:end]
    return (positions - torch.arange(begin, end, dtype=torch.int32)).T


def _with_offsets(indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Returns the mRoPE positions, `[3, 1, tokens]`: each token's index plus its offsets."""
    return (indices.flatten() + offsets[: indices.numel()].T)[:, None]


class Qwen35WithVision(Qwen35ForCausalLM):
    # The engine moves nothing: pixels go to the GPU only for as long as the tower needs them.
    multimodal_data_device_paths = ()

    def __init__(self, model_config: Any) -> None:
        super().__init__(model_config)
        self.vision = tower_of(self.plan.checkpoint).config
        for attention in [module for module in self.modules() if isinstance(module, Attention)]:
            if attention.rotary_emb is None:
                message = "this host rotates inside its attention kernel, which has no interleaved mRoPE"
                raise refusal("host-unsupported", message, "leave TRTLLM_QWEN35_VISION unset")
            attention.rotary_emb = InterleavedRope(attention.rotary_emb, self.vision.rope_axes)
        # The engine is not told of mRoPE. Host faults: it would join the positions of those requests that
        # have any, and misalign the rest, and it has none for draft tokens.
        listen(self, self._prepare_positions)
        listen(self, self._note_media)
        self.model.register_forward_pre_hook(self._place_media, with_kwargs=True)
        if self.plan.loads_mtp:
            self.mtp.register_forward_pre_hook(self._place_media_in_the_draft, with_kwargs=True)

    def post_load_weights(self) -> None:
        super().post_load_weights()
        # One buffer has the offsets of each token of a step, and one those of each sequence's last token.
        self._token_offsets, self._last_offsets = torch.zeros(
            2, self.model_config.max_num_tokens, 3, dtype=torch.int32, device=current_device()
        )
        if self.model_config.mapping.is_first_pp_rank():
            weight = self.model.embed_tokens.weight
            self.visual = load_tower(tower_of(self.plan.checkpoint), weight.dtype, weight.device)

    def _prepare_positions(self, step: Step) -> None:
        requests = zip((*step.prompts, *step.decodes), step.attn_metadata.seq_lens.tolist(), strict=True)
        offsets = [_offsets(*request, row < len(step.prompts)) for row, request in enumerate(requests)]
        upload(self._token_offsets, torch.cat(offsets))
        upload(self._last_offsets, torch.stack([sequence[-1] for sequence in offsets]))

    def _note_media(self, step: Step) -> None:
        """The host's own list of media omits text-only prompts, so it does not match the rows."""
        self._step_media = [(prompt.py_multimodal_data or {}).get(MEDIA) for prompt in step.prompts]

    def _media_between(self, media: dict[str, Any], begin: int, end: int) -> Placed:
        """Returns the media in tokens `begin` to `end`. The tower runs once for all chunks of a prompt."""
        if "embeddings" not in media:
            media["embeddings"] = embed_media(self.visual, media["patches"], media["grids"])
        first, last = torch.searchsorted(media["rows"], torch.tensor([begin, end])).tolist()
        return media["rows"][first:last] - begin, media["embeddings"][first:last]

    def _find_media(self, metadata: Any) -> tuple[list[Placed], list[Placed]]:
        """Returns the media among the step's tokens, and among those one later, which an MTP head reads."""
        here: list[Placed] = []
        following: list[Placed] = []
        offset = 0
        cached = metadata.kv_cache_params.num_cached_tokens_per_seq
        for media, begin, length in zip(self._step_media, cached, metadata.seq_lens.tolist(), strict=False):
            end = begin + length
            if media and media["rows"][0] <= end and begin <= media["rows"][-1]:
                for found, shift in ((here, 0), (following, 1)):
                    rows, values = self._media_between(media, begin + shift, end + shift)
                    found.append((rows + offset, values))
                if media["rows"][-1] < end:
                    del media["embeddings"]
            offset += length
        return here, following

    def _embed(self, media: list[Placed], input_ids: torch.Tensor) -> torch.Tensor:
        """Media tokens keep their own ids, as the executor refuses any beyond the vocabulary."""
        embeddings = self.model.embed_tokens(input_ids)
        for rows, values in media:
            embeddings[rows.to(embeddings.device)] = values
        return embeddings

    def _place_media(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        metadata = kwargs["attn_metadata"]
        changes: Json = {"position_ids": _with_offsets(kwargs["position_ids"], self._token_offsets)}
        is_first = self.model_config.mapping.is_first_pp_rank()
        media, following = self._find_media(metadata) if is_first else ([], [])
        self._first_draft_pass = following if self.plan.loads_mtp else None
        if media:
            changes |= {"input_ids": None, "inputs_embeds": self._embed(media, kwargs["input_ids"])}
        return args, kwargs | changes

    def _place_media_in_the_draft(self, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The MTP head's first pass has the step's tokens, and later ones have one per sequence."""
        media, self._first_draft_pass = self._first_draft_pass, None
        offsets = self._last_offsets if media is None else self._token_offsets
        return args, kwargs | {
            "position_ids": _with_offsets(kwargs["position_ids"], offsets),
            "embed_tokens": functools.partial(self._embed, media or []),
        }

    def forward(self, *args: Any, multimodal_params: Sequence[Any] | None = None, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)
