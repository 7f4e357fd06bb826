"""Drafts for the standard checkpoints, and the logits that `examples/drafts.py` says they give.

What needs Transformers 5 is imported late, because a host's process imports the tests under Transformers 4.
"""

import functools
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.fixtures import made, read_tensors
from tests.fixtures.catalog import Spec
from tests.host.speculation import probes

_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def target(name):
    from tests.fixtures.oracle import oracle

    return oracle(made(name), Spec.parse(name)).requires_grad_(False)


def mtp_head(folder, config):
    from examples.drafts import MtpHead
    from tests.fixtures.oracle import SCALES, dequantize

    tensors = read_tensors(folder)
    names = [name for name in tensors if name.startswith("mtp.") and not SCALES.search(name)]
    state = {name.removeprefix("mtp."): dequantize(tensors, name) for name in names}
    if experts := getattr(config, "num_experts", 0):
        stem = "layers.0.mlp.experts"
        gate, up, down = (
            torch.stack([state.pop(f"{stem}.{i}.{part}_proj.weight") for i in range(experts)])
            for part in ("gate", "up", "down")
        )
        state[f"{stem}.gate_up_proj"], state[f"{stem}.down_proj"] = torch.cat([gate, up], 1), down
    head = MtpHead(config)
    head.load_state_dict(state)
    return head.requires_grad_(False)


@functools.cache
def eagle3_draft(heads=4, kv_heads=4, head_dim=32):
    """A random one and its folder. By default its heads are half as wide as the target's."""
    from transformers import LlamaConfig

    from examples.drafts import Eagle3Draft
    from tests.fixtures.source import VOCAB_SIZE, random_tensor

    config = LlamaConfig(
        architectures=["LlamaForCausalLMEagle3"],
        hidden_size=128,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=VOCAB_SIZE,
        draft_vocab_size=128,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        dtype="bfloat16",
    )
    draft = Eagle3Draft(config).requires_grad_(False)
    for name, parameter in draft.named_parameters():
        parameter.copy_(random_tensor(name, parameter.shape) + (parameter.dim() == 1))
    draft.keep_tokens(torch.arange(128) * 2 + 1)
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    config.save_pretrained(folder)
    stored = {name: t.bfloat16() if t.is_floating_point() else t for name, t in draft.state_dict().items()}
    save_file(stored, folder / "model.safetensors")
    return draft, folder


def settings_of(method, k):
    return probes.eagle3(k, eagle3_draft()[1]) if method == "eagle3" else getattr(probes, method)(k)


def draft_logits(model, draft, tokens, k):
    """Of the k tokens drafted after `tokens`, each from the whole sequence with no cache."""
    ids = torch.tensor([tokens])
    states = draft.from_target(model(ids[:, :-1], use_cache=False, output_hidden_states=True).hidden_states)
    rows = []
    for _ in range(k):
        own, logits = draft(states, model.get_input_embeddings()(ids[:, 1:]), model.lm_head)
        rows.append(logits[0, -1])
        states = torch.cat((states, own[:, -1:]), dim=1)
        ids = torch.cat((ids, draft.token_ids(logits[:, -1:].argmax(-1))), dim=1)
    return torch.stack(rows)
