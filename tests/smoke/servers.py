"""Servers made of Transformers, honest and faulty. They share no arithmetic with `smoke`'s reference."""

import contextlib
import dataclasses
import re
from unittest import mock

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from tests.fixtures import read_tensors
from tests.host.rig import formats
from trtllm_qwen35 import load_model, open_checkpoint
from trtllm_qwen35.api.generator import Rounding
from trtllm_qwen35.commands.smoke.arithmetic import Arithmetic, fewest_bits
from trtllm_qwen35.commands.smoke.prompts import Prompter
from trtllm_qwen35.commands.smoke.replies import Answer, Token
from trtllm_qwen35.commands.smoke.server import prove_server
from trtllm_qwen35.engines.embedded import DEFAULT_MAX_TOKENS, DEFAULT_PROMPT

CHUNK = 128


@dataclasses.dataclass(frozen=True)
class Setup:
    dtype: str = "bfloat16"
    batch: int = 16
    attention: str = "sdpa"
    recurrent_prefill: bool = False
    rounds_activations: bool = True
    """Where the checkpoint has scales for them."""
    fp8_kv_cache: bool = False
    logprobs: bool = True
    says_what_it_rounds: bool = False
    """As this package's own servers do."""


def _fp8(x, scale=1.0):
    return ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def _nvfp4(x, scale):
    packed, scales = formats.to_nvfp4(x.float().flatten(0, -2) / scale, swizzled=False)
    return (formats.from_nvfp4(packed.clone(), scales, swizzled=False) * scale).view(x.shape).to(x.dtype)


def _round_activations(model, folder):
    tensors = read_tensors(folder)
    for name, scale in tensors.items():
        if name.endswith(".input_scale") and not name.startswith("mtp"):
            stem = name.removesuffix(".input_scale")
            rounded = _nvfp4 if f"{stem}.weight_scale_2" in tensors else _fp8
            module = model.get_submodule(stem.replace("language_model.", ""))
            module.register_forward_pre_hook(
                lambda _, x, rounded=rounded, scale=scale: rounded(x[0], scale.item())
            )


def _with_an_fp8_kv_cache(model):
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.v_proj.register_forward_hook(lambda _, __, values: _fp8(values))
    rotate = modeling.apply_rotary_pos_emb

    def rotate_and_round(*args):
        queries, keys = rotate(*args)
        return queries, _fp8(keys)

    return mock.patch.object(modeling, "apply_rotary_pos_emb", rotate_and_round)


def _edit(pattern, change):
    def fault(model):
        chosen = [weight for name, weight in model.named_parameters() if re.search(pattern, name)]
        assert chosen, pattern
        for weight in chosen:
            weight.copy_(change(weight))

    return fault


def _first_rank_only(weight):
    return weight * (torch.arange(weight.shape[1]) < weight.shape[1] // 2)


def _swap(first, second):
    def fault(model):
        for module in [module for module in model.modules() if hasattr(module, first)]:
            one, other = getattr(module, first), getattr(module, second)
            one.weight, other.weight = other.weight, one.weight

    return fault


def _rope(**settings):
    def fault(model):
        model.config.rope_parameters |= settings
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)

    return fault


def _no_rope(model):
    model.model.rotary_emb.register_forward_hook(
        lambda _, __, tables: (torch.ones_like(tables[0]), 0 * tables[1])
    )


def _neighbours_rotated(_model):
    def rotate(queries, keys, cos, sin):
        cos, sin = (table[:, None, :, : table.shape[-1] // 2] for table in (cos, sin))
        width = 2 * cos.shape[-1]
        return [
            torch.cat((even * cos - odd * sin, odd * cos + even * sin, x[..., width:]), dim=-1)
            for x in (queries, keys)
            for even, odd in [(x[..., :width:2], x[..., 1:width:2])]
        ]

    return mock.patch.object(modeling, "apply_rotary_pos_emb", rotate)


def _unscaled_attention(model):
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.scaling = 1.0


def _state_lost_between_chunks(_model):
    """The convolution's window and the recurrent state, as on the hosts that had this fault."""
    forward = modeling.Qwen3_5GatedDeltaNet.forward

    def in_chunks(module, hidden_states, cache=None, attention_mask=None, **options):
        if hidden_states.shape[1] <= CHUNK:
            return forward(module, hidden_states, cache, attention_mask, **options)
        *earlier, last = hidden_states.split(CHUNK, dim=1)
        outputs = [forward(module, chunk) for chunk in earlier]
        return torch.cat([*outputs, forward(module, last, cache, **options)], dim=1)

    return mock.patch.object(modeling.Qwen3_5GatedDeltaNet, "forward", in_chunks)


def _state_lost_in_decoding(_model):
    forward = modeling.Qwen3_5GatedDeltaNet.forward
    return mock.patch.object(
        modeling.Qwen3_5GatedDeltaNet,
        "forward",
        lambda module, hidden_states, *args, **kwargs: (
            forward(module, hidden_states)
            if hidden_states.shape[1] == 1
            else forward(module, hidden_states, *args, **kwargs)
        ),
    )


class StaleReuse:
    """A prompt that was seen before starts at its last block, with those blocks and without their state."""

    def __init__(self, _model):
        self._forward = modeling.Qwen3_5GatedDeltaNet.forward

    def patch(self):
        def from_the_last_block(module, hidden_states, cache=None, attention_mask=None, **options):
            reused = (hidden_states.shape[1] - 1) // 32 * 32
            earlier = [self._forward(module, hidden_states[:, :reused])] if reused else []
            return torch.cat(
                [*earlier, self._forward(module, hidden_states[:, reused:], cache, **options)], dim=1
            )

        return mock.patch.object(modeling.Qwen3_5GatedDeltaNet, "forward", from_the_last_block)


_NORMS = r"layernorm|[qk]_norm|model\.norm"
FAULTS = {
    "one matrix x 1.1": _edit(r"layers\.0\.mlp\.down_proj", lambda w: 1.1 * w),
    "one layer's scales x 1.5": _edit(r"layers\.1\.mlp", lambda w: 1.5 * w),
    "no norm offset": _edit(_NORMS, lambda w: w - 1),
    "norm offset twice": _edit(_NORMS, lambda w: w + 1),
    "no final norm offset": _edit(r"model\.norm", lambda w: w - 1),
    "no query and key norm offset": _edit("[qk]_norm", lambda w: w - 1),
    "gated norm with an offset": _edit(r"linear_attn\.norm", lambda w: w + 1),
    "last reduction lost": _edit(r"layers\.3\.mlp\.down_proj", _first_rank_only),
    "linear attention's reductions lost": _edit("out_proj", _first_rank_only),
    "full attention's reductions lost": _edit(r"\.o_proj", _first_rank_only),
    "no RoPE": _no_rope,
    "default rope_theta": _rope(rope_theta=1e4),
    "RoPE on neighbours": _neighbours_rotated,
    "attention not scaled": _unscaled_attention,
    "state lost between chunks": _state_lost_between_chunks,
    "state lost in decoding": _state_lost_in_decoding,
    "stale state in reuse": StaleReuse,
    "in_proj_a and in_proj_b swapped": _swap("in_proj_a", "in_proj_b"),
    "gate and up swapped": _swap("gate_proj", "up_proj"),
    "convolution reversed": _edit("conv1d", lambda w: w.flip(-1)),
    "A_log not loaded": _edit("A_log", torch.zeros_like),
}
"""Each changes a model, and may return a patch to generate under."""
_OUTPUTS = {"MLP": r"mlp\.down_proj", "mixer": r"(out|o)_proj"}
LAYER_FAULTS = {
    f"layer {layer}: {block} {label}": _edit(rf"layers\.{layer}\..*{pattern}", change)
    for layer in range(4)
    for block, pattern in _OUTPUTS.items()
    for label, change in (
        ("x 2", lambda w: 2 * w),
        ("x 0.5", lambda w: w / 2),
        ("half lost", _first_rank_only),
    )
} | {
    f"layer {layer}: {name} x 2": _edit(rf"layers\.{layer}\..*{name}", lambda w: 2 * w)
    for layer, name in ((0, "gate_proj"), (2, "gate_proj"), (1, "in_proj_z"), (3, "q_proj"), (3, "v_proj"))
}


class Server:
    """Stands in for `smoke`'s client. It answers every prompt beforehand, the short ones in batches."""

    url = "in this process"

    @torch.no_grad()
    def __init__(self, folder, setup=None, fault=None, long_prompt=2 * CHUNK):
        self.checkpoint, self.setup, self.long_prompt = open_checkpoint(folder), setup or Setup(), long_prompt
        self.prompter, self.model = Prompter(self.checkpoint), load_model(folder, dtype=self.setup.dtype)
        self.model.set_attn_implementation(self.setup.attention)
        patches = [fault and fault(self.model), self.setup.fp8_kv_cache and _with_an_fp8_kv_cache(self.model)]
        self._stale = patches.pop(0) if isinstance(patches[0], StaleReuse) else None
        self._salts = set()
        if self.setup.recurrent_prefill:
            patches.append(
                mock.patch.object(
                    modeling, "torch_chunk_gated_delta_rule", modeling.torch_recurrent_gated_delta_rule
                )
            )
        if self.setup.rounds_activations:
            _round_activations(self.model, folder)
        self.replies, self._patches = {}, list(filter(None, patches))
        self.rounding = None
        if self.setup.says_what_it_rounds:
            bits = (
                16
                if not self.setup.rounds_activations
                else fewest_bits(Arithmetic.ACTIVATIONS, self.checkpoint)
            )
            self.rounding = Rounding(bits, 8 if self.setup.fp8_kv_cache else 16)
        self._answer(self.prompter.short(DEFAULT_PROMPT), self.setup.batch, DEFAULT_MAX_TOKENS)
        self._answer(self.prompter.long(long_prompt), 1, 8)

    @torch.no_grad()
    def _answer(self, prompts, batch, max_tokens):
        with contextlib.ExitStack() as stack:
            for patch in self._patches:
                stack.enter_context(patch)
            for start in range(0, len(prompts), batch):
                self._generate(prompts[start : start + batch], max_tokens)

    def _generate(self, prompts, max_tokens):
        width = max(len(prompt.ids) for prompt in prompts)
        ids = torch.tensor([(-1,) * (width - len(prompt.ids)) + prompt.ids for prompt in prompts])
        output = self.model.generate(
            ids.clamp(min=0),
            attention_mask=ids >= 0,
            do_sample=False,
            max_new_tokens=max_tokens,
            eos_token_id=self.prompter.stops,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        best = torch.stack(output.logits, dim=1).float().log_softmax(-1).topk(5).values.tolist()
        for prompt, tokens, logprobs in zip(prompts, output.sequences[:, width:].tolist(), best, strict=True):
            end = next(
                (place + 1 for place, token in enumerate(tokens) if token in self.prompter.stops), None
            )
            listed = [
                Token("", token, top[0], tuple(top)) for token, top in zip(tokens, logprobs, strict=True)
            ]
            self.replies[prompt.text] = listed[:end]

    def _warm_reply(self, text):
        cold = self.replies[text]
        with self._stale.patch():
            self._answer([self.prompter.plain(text)], 1, 8)
        warm, self.replies[text] = self.replies[text], cold
        return warm

    def complete(self, text, max_tokens, cache_salt=None, **_):
        is_warm = cache_salt is not None and cache_salt in self._salts
        self._salts.add(cache_salt)
        if text not in self.replies:
            unanswered = [prompt for prompt in self.prompter.further() if prompt.text not in self.replies]
            self._answer(unanswered[:32], 32, DEFAULT_MAX_TOKENS)
        tokens = tuple(
            (self._warm_reply(text) if is_warm and self._stale else self.replies[text])[:max_tokens]
        )
        ids = tuple(token.id for token in tokens)
        finish = "stop" if ids[-1] in self.prompter.stops else "length"
        return Answer(
            self.prompter.decode(*ids, special=False),
            finish,
            token_ids=ids,
            tokens=tokens if self.setup.logprobs else (),
        )

    def stream(self, *_, **__):
        return []

    @torch.inference_mode()
    def smoke(self):
        options = {"max_tokens": DEFAULT_MAX_TOKENS, "long_prompt": self.long_prompt}
        return prove_server(self.checkpoint, self, DEFAULT_PROMPT, parsers=False, tolerance=1, **options)
