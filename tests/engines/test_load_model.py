"""`load_model` against Transformers' own Qwen3.5 with weights that ModelOpt decoded."""

import pytest
import torch

from tests.fixtures import NAMES, SHARED_NAMES, edited, expected, made, relative_error, shared
from tests.fixtures.slow_heads import PROMPT, long_reply, slow_heads
from trtllm_qwen35 import Qwen35Error, load_model

CHECKPOINTS = [(made, name) for name in NAMES] + [(shared, name) for name in SHARED_NAMES]


@pytest.mark.parametrize(("source", "name"), CHECKPOINTS)
@torch.no_grad()
def test_float32_matches_the_oracle(monkeypatch, source, name):
    if "awq" in name:
        monkeypatch.setenv("TRTLLM_QWEN35_FORCE", "1")
    model, (ids, logits) = load_model(source(name), dtype=torch.float32), expected(source(name))
    assert relative_error(model(ids).logits, logits) < 1e-4

    def cached(cuts):
        cache, pieces = None, []
        for piece in ids.tensor_split(cuts, dim=1):
            output = model(piece, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            pieces.append(output.logits)
        return torch.cat(pieces[1:], dim=1)

    assert relative_error(cached([67, 68, 69]), logits[:, 67:]) < 1e-4
    # Transformers 4.57 itself forgets the recurrent state between chunks.
    if "Qwen3Next" not in type(model).__name__:
        assert relative_error(cached([20, 45]), logits[:, 20:]) < 1e-4

    batch = torch.cat([ids, ids.roll(30, dims=1)])
    mask = (torch.arange(70) >= torch.tensor([[0], [30]])).long()
    mixed = model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)).logits
    assert relative_error(torch.cat([mixed[0], mixed[1, 30:]]), torch.cat([logits[0], logits[0, :40]])) < 1e-4


@pytest.mark.parametrize("name", ["dense-vlm-nvfp4-kv", "dense-text-fp8", "moe-text-nvfp4", "moe-text-fp8"])
@torch.no_grad()
def test_bf16_is_the_default_and_within_its_error(name):
    ids, logits = expected(made(name))
    model = load_model(made(name))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    # The median, because rounding sends a few tokens to another expert. BF16 has 8 bits.
    errors = (model(ids).logits.float() - logits).norm(dim=-1) / logits.norm(dim=-1)
    assert errors.median() < 4 * 2**-8


def test_tied_embeddings_are_one_parameter():
    model = load_model(made("dense-text-nvfp4-tied"))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_changing_the_model_leaves_the_checkpoint_alone(tmp_path):
    file = edited(made("dense-vlm-bf16"), tmp_path) / "model.safetensors"
    before = file.read_bytes()
    load_model(tmp_path).lm_head.weight.data.zero_()
    assert file.read_bytes() == before


@pytest.mark.parametrize("name", ["dense-text-nvfp4-awq", "dense-text-int4-awq"])
def test_damaged_awq_exports_are_refused(name):
    with pytest.raises(Qwen35Error, match=r"(?s)awq-damaged.*TRTLLM_QWEN35_FORCE=1"):
        load_model(made(name))


def test_an_extra_tensor_stops_the_load_unless_forced(tmp_path, monkeypatch):
    folder = edited(
        made("dense-text-fp8"), tmp_path, tensors=lambda t: t.update({"v_head.weight": torch.ones(2)})
    )
    with pytest.raises(Qwen35Error, match=r"v_head\.weight"):
        load_model(folder)
    monkeypatch.setenv("TRTLLM_QWEN35_FORCE", "1")
    assert load_model(folder).config.num_hidden_layers == 4


def test_the_state_of_a_bf16_model_does_not_drift_over_a_long_reply(tmp_path):
    ids = torch.tensor([long_reply(folder := slow_heads(tmp_path))])
    model, cache, rows = load_model(folder, torch.bfloat16), None, []
    with torch.no_grad():
        wanted, peer = (one(ids).logits[0, -16:] for one in (load_model(folder, torch.float32), model))
        for tokens in (ids[:, :PROMPT], *ids[:, PROMPT:].split(1, dim=1)):
            output = model(tokens, past_key_values=cache, use_cache=True)
            cache, rows = output.past_key_values, [*rows[-15:], output.logits[0, -1]]
    assert relative_error(torch.stack(rows), wanted) < 2 * relative_error(peer, wanted)
