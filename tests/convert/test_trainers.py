"""Adapters as other trainers than PEFT save them, against the formula that each trainer publishes."""

import pytest
import torch

from tests.convert.adapters import MLX, PEFT, RANK, SCALE, TEXT, in_float32, merge, noise, pair, save, saved
from tests.convert.helpers import drop, read
from tests.fixtures import edited, made, read_tensors

EXPERTS, HIDDEN, WIDTH, VOCABULARY, KEYS, VALUES = 12, 128, 96, 272, 128, 256
LAYER, MLX_LAYER = f"{TEXT}.layers.0", "language_model.model.layers.0"
STACK, QKV, OUT = f"{LAYER}.mlp.experts", f"{LAYER}.linear_attn.in_proj_qkv", f"{LAYER}.linear_attn.out_proj"
EMBEDDING = f"{TEXT}.embed_tokens"
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its experts are not square, as in the released models, so a transposed update can't pass."""

    def narrow(tensors):
        drop("mtp.")(tensors)
        for name, tensor in tensors.items():
            tensor = tensor[:, : 2 * WIDTH] if name.endswith("experts.gate_up_proj") else tensor
            tensor = tensor[..., :WIDTH] if name.endswith("experts.down_proj") else tensor
            tensors[name] = tensor.float().contiguous()

    folder = tmp_path_factory.mktemp("base")
    return edited(
        made("moe-vlm-bf16"), folder, lambda c: c["text_config"].update(moe_intermediate_size=WIDTH), narrow
    )


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return in_float32("dense-vlm-bf16", tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def of_experts(stem, part, stack):
    if part == "gate_up_proj":
        return of_experts(stem, "gate_proj", stack[:, :WIDTH]) | of_experts(stem, "up_proj", stack[:, WIDTH:])
    return {f"{stem}.{expert}.{part}": matrix for expert, matrix in enumerate(stack)}


def weights_of(folder):
    """Returns every tensor without its `.weight`, and the experts one by one."""
    weights = {}
    for name, tensor in read_tensors(folder).items():
        stem, _, leaf = name.rpartition(".")
        is_stack = stem.endswith(".experts")
        weights |= of_experts(stem, leaf, tensor) if is_stack else {name.removesuffix(".weight"): tensor}
    return weights


def assert_adds(adapter, base, changes):
    """Nothing else may change."""
    out = adapter.with_name("out")
    result = merge(adapter, out, base)
    assert result.exit_code == 0, result.output
    before, after = weights_of(base), weights_of(out)
    if "lm_head" in changes:
        before.setdefault("lm_head", before[EMBEDDING])
    assert set(changes) <= set(after) == set(before)
    wrong = [n for n in before if not torch.allclose(after[n], before[n] + changes.get(n, 0), 1e-6, 1e-6)]
    assert not wrong
    return result.output


UNSLOTH = {"auto_mapping": {"base_model_class": "Qwen3_5MoeForConditionalGeneration", "unsloth_fixed": True}}
RECORD = {"lora_A_layout": "grouped_by_expert", "parameters": {"down_proj": {"lora_B_layout": "rank_major"}}}


@pytest.mark.parametrize(
    ("marks", "grouped"),
    [
        (UNSLOTH, "gate_up_proj down_proj"),
        (UNSLOTH | {"peft_version": "0.18.1"}, "gate_up_proj down_proj"),
        ({"lora_B_layout": "grouped_by_expert"}, "gate_up_proj down_proj"),
        (UNSLOTH | {"lora_B_layout": "rank_major"}, ""),
        ({"lora_B_layout": "grouped_by_expert", "unsloth_fused_expert_lora": RECORD}, "gate_up_proj"),
    ],
    ids=["unmarked", "unmarked and transposed", "grouped", "as PEFT", "by parameter"],
)
def test_unsloth(tmp_path, base, marks, grouped):
    """Expert e's rank j is column `e * rank + j` of a grouped `lora_B`, and `j * experts + e` otherwise."""
    tensors, changes = {}, {}
    for module, part, shape in (
        (f"{STACK}.base_layer", "gate_up_proj", (2 * WIDTH, HIDDEN)),
        (STACK, "down_proj", (HIDDEN, WIDTH)),
    ):
        is_transposed = marks.get("peft_version") == "0.18.1"
        rows, columns = shape[::-1] if is_transposed else shape
        a, b = noise(EXPERTS, RANK, columns), noise(EXPERTS, rows, RANK)
        flat = b.permute(1, 0, 2) if part in grouped.split() else b.permute(1, 2, 0)
        tensors |= pair(module, a.flatten(0, 1), flat.flatten(1))
        changes |= of_experts(STACK, part, SCALE * ((b @ a).mT if is_transposed else b @ a))
    assert_adds(saved(tmp_path / "adapter", tensors, PEFT | marks), base, changes)


def test_tinker(tmp_path, base):
    """It splits q, k and v, calls gate, down and up w1, w2 and w3, and lets experts share one factor."""
    tensors, parts = {}, []
    for part, rows in (("k", KEYS), ("q", KEYS), ("v", VALUES)):
        a, b = noise(RANK, HIDDEN), noise(rows, RANK)
        tensors |= pair(f"model.layers.0.linear_attn.in_proj_{part}", a, b)
        parts.append(SCALE * b @ a)
    changes = {QKV: torch.cat([parts[1], parts[0], parts[2]])}
    for name, part, counts in (
        ("w1", "gate_proj", (1, EXPERTS)),
        ("w2", "down_proj", (EXPERTS, 1)),
        ("w3", "up_proj", (EXPERTS, EXPERTS)),
    ):
        a, b = noise(counts[0], RANK, SHAPES[part][1]), noise(counts[1], SHAPES[part][0], RANK)
        tensors |= pair(f"model.layers.0.mlp.experts.{name}", a, b)
        changes |= of_experts(STACK, part, SCALE * b @ a)
    a, b = noise(RANK, HIDDEN), noise(VOCABULARY, RANK)
    tensors |= pair("model.unembed_tokens", a, b)
    assert_adds(saved(tmp_path / "adapter", tensors), base, changes | {"lm_head": SCALE * b @ a})


@pytest.mark.parametrize("head", ["model.unembed_tokens", EMBEDDING], ids=["as trained", "as exported"])
def test_tinker_changes_only_the_head_of_a_tied_model(tmp_path, tied, head):
    a, b = noise(RANK, HIDDEN), noise(VOCABULARY, RANK)
    assert_adds(saved(tmp_path / "adapter", pair(head, a, b)), tied, {"lm_head": SCALE * b @ a})


def test_ms_swift(tmp_path, base):
    """Its Megatron export has experts one by one, and `lora_llm` saves the tower in a file of its own."""
    a, b = noise(RANK, HIDDEN), noise(2 * WIDTH, RANK)
    adapter = saved(tmp_path / "adapter", pair(f"{STACK}.5.gate_up_proj", a, b))
    gate, up = (SCALE * b @ a).chunk(2)
    name = "model.visual.merger.linear_fc2"
    before = weights_of(base)[name]
    save({f"base_model.model.{name}.weight": 2 * before}, adapter / "vit.safetensors")
    assert_adds(adapter, base, {f"{STACK}.5.gate_proj": gate, f"{STACK}.5.up_proj": up, name: before})


def test_llama_factory_with_ktransformers(tmp_path, base):
    a, b = noise(RANK, VALUES), noise(HIDDEN, RANK)
    adapter, changes, experts = saved(tmp_path / "adapter", pair(OUT, a, b)), {OUT: SCALE * b @ a}, {}
    for part, (rows, columns) in SHAPES.items():
        a, b = noise(EXPERTS, RANK, columns), noise(EXPERTS, rows, RANK)
        stem = f"layers.0.experts.{part.removesuffix('proj')}lora"
        experts |= {f"{stem}_a": a, f"{stem}_b": b}
        changes |= of_experts(STACK, part, SCALE * b @ a)
    save(experts, adapter / "fused_expert_lora.safetensors")
    assert_adds(adapter, base, changes)


def test_verl_and_a_file_that_may_hold_trained_weights(tmp_path, base):
    a, b = noise(RANK, VALUES), noise(HIDDEN, RANK)
    tensors = pair(OUT.replace(".0.", ".0._fsdp_wrapped_module."), a, b)
    settings = PEFT | {"runtime_config": {"ephemeral_gpu_offload": False}, "a_later_switch": False}
    adapter = saved(tmp_path / "adapter", tensors, settings)
    (adapter / "non_lora_state_dict.bin").touch()
    refused = merge(adapter, tmp_path / "refused", base)
    assert refused.exit_code == 1 and "what non_lora_state_dict.bin beside" in refused.output
    (adapter / "non_lora_state_dict.bin").unlink()
    assert_adds(adapter, base, {OUT: SCALE * b @ a})


def test_mlx(tmp_path, base):
    """A linear adds `scale * x @ lora_a @ lora_b`, and an expert `scale * x @ lora_a.T @ lora_b.T`."""
    a, b = noise(VALUES, RANK), noise(RANK, HIDDEN)
    tensors = {f"{MLX_LAYER}.linear_attn.out_proj.lora_a": a, f"{MLX_LAYER}.linear_attn.out_proj.lora_b": b}
    changes = {OUT: SCALE * (a @ b).T}
    for part, (rows, columns) in SHAPES.items():
        a, b = noise(EXPERTS, RANK, columns), noise(EXPERTS, rows, RANK)
        stem = f"{MLX_LAYER}.mlp.switch_mlp.{part}"
        tensors |= {f"{stem}.lora_a": a, f"{stem}.lora_b": b}
        changes |= of_experts(STACK, part, SCALE * b @ a)
    assert_adds(saved(tmp_path / "adapter", tensors, MLX), base, changes)


def test_mlx_keeps_an_embedding_tied(tmp_path, tied):
    a, b, stem = noise(VOCABULARY, RANK), noise(RANK, HIDDEN), "language_model.model.embed_tokens"
    adapter = saved(tmp_path / "adapter", {f"{stem}.lora_a": a, f"{stem}.lora_b": b}, MLX)
    assert_adds(adapter, tied, {EMBEDDING: SCALE * a @ b})
    assert read(tmp_path / "out")["tie_word_embeddings"]


def test_mlx_dora(tmp_path, base):
    a, b, lengths = noise(VALUES, RANK), noise(RANK, HIDDEN), 1 + noise(HIDDEN)
    stem, before = f"{MLX_LAYER}.linear_attn.out_proj", weights_of(base)[OUT]
    tensors = {f"{stem}.lora_a": a, f"{stem}.lora_b": b, f"{stem}.m": lengths}
    direction = torch.nn.functional.normalize(before + SCALE * (a @ b).T, dim=1)
    adapter = saved(tmp_path / "adapter", tensors, MLX | {"fine_tune_type": "dora"})
    assert_adds(adapter, base, {OUT: lengths[:, None] * direction - before})


def zeros(module, a=(RANK, VALUES), b=(HIDDEN, RANK)):
    return pair(module, torch.zeros(a), torch.zeros(b))


SOUND, FLAT = zeros(OUT), zeros(STACK, (EXPERTS * RANK, WIDTH), (HIDDEN, EXPERTS * RANK))
TOWER = zeros("model.visual.blocks.0.attn.proj")


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        (PEFT | {"use_later_variant": True}, SOUND, "sets use_later_variant"),
        (PEFT | {"init_lora_weights": "later_method"}, SOUND, "init_lora_weights later_method"),
        (PEFT | {"lora_alpha": 0}, SOUND, "verl"),
        (PEFT | {"nvfp4_merge_aware": {"scale_mode": "fresh"}}, SOUND, "axolotl merge-lora"),
        (PEFT | {"r": 8}, SOUND, "has rank 2 and the adapter's r is 8"),
        (PEFT | {"use_dora": True}, SOUND, "lacks its magnitudes"),
        (PEFT | {"lora_B_layout": "tiled"}, FLAT, "lora_B_layout 'tiled'"),
        (PEFT | {"unsloth_fused_expert_lora": {"lora_A_layout": "tiled"}}, FLAT, "lora_A_layout"),
        (PEFT, SOUND | {f"{OUT}.lora_diag": torch.ones(2)}, "lora_diag belongs to a variant"),
        (PEFT, SOUND | {"v_head.summary.weight": torch.ones(2)}, "v_head.summary.weight"),
        (PEFT, SOUND | {f"{STACK}.down_proj": torch.ones(EXPERTS, HIDDEN, WIDTH)}, "only a part"),
        (PEFT, SOUND | zeros(OUT.replace(TEXT, "model")), "both for"),
        (PEFT, zeros(f"{LAYER}.linear_attn.in_proj_qkvz"), "in_proj_qkvz"),
        (PEFT, zeros(f"{LAYER}.linear_attn.conv1d", (RANK, 512, 4), (512, RANK, 1)), "this kind of update"),
        (PEFT, zeros(f"{STACK}.w1", (3, RANK, HIDDEN), (EXPERTS, WIDTH, RANK)), "don't belong together"),
        (PEFT, zeros(EMBEDDING, (RANK, HIDDEN), (VOCABULARY, RANK)), "is an embedding"),
        (MLX | {"fine_tune_type": "full"}, {}, "fine_tune_type is 'full'"),
        (MLX | {"lora_parameters": {"rank": 2, "scale": 1, "gain": 2}}, {}, "lora_parameters.gain"),
        (MLX, {f"{MLX_LAYER}.input_layernorm.weight": torch.ones(HIDDEN)}, "nothing else from MLX"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_adapters_own_faults_are_not_blamed_on_the_base(tmp_path, base, settings, tensors, words):
    result = merge(saved(tmp_path / "adapter", tensors, settings), tmp_path / "out", base)
    assert result.exit_code == 1 and "adapter-invalid" in result.output and words in result.output
    assert "does not fit" not in result.output and "--base" not in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "tensors",
    [
        zeros(OUT.replace(".0.", ".9.")),
        zeros(OUT, (RANK, 64)),
        zeros(QKV.removesuffix("kv"), (RANK, HIDDEN), (64, RANK)),
        zeros(f"{STACK}.w1", (1, RANK, HIDDEN), (8, WIDTH, RANK)),
        {"model.visual.merger.norm.weight": torch.ones(3)},
    ],
    ids=["layers", "width", "heads", "experts", "tower"],
)
def test_other_shapes_show_another_base(tmp_path, base, tensors):
    adapter = saved(tmp_path / "adapter", tensors, PEFT | {"base_model_name_or_path": "Qwen/Qwen3.5-27B"})
    output = merge(adapter, tmp_path / "out", base).output
    assert "does not fit the base" in output and "it names Qwen/Qwen3.5-27B" in output


@pytest.mark.parametrize(("name", "warns"), [("Qwen3.6-27B", True), ("qwen3.5-27b-local", False)])
def test_a_name_shows_a_base_of_another_generation(tmp_path, base, name, warns):
    (tmp_path / name).symlink_to(base)
    adapter = saved(tmp_path / "adapter", SOUND, PEFT | {"base_model_name_or_path": "Qwen/Qwen3.5-27B"})
    result = merge(adapter, tmp_path / "out", tmp_path / name)
    assert result.exit_code == 0 and ("warning[base-mismatch]" in result.output) == warns


def test_a_base_without_the_tower_takes_the_text_part(tmp_path, base):
    text_only = edited(base, tmp_path / "base", tensors=drop("visual."))
    adapter = saved(tmp_path / "adapter", SOUND | TOWER)
    assert "add --text-only" in merge(adapter, tmp_path / "out", text_only).output
    assert merge(adapter, tmp_path / "out", text_only, "--text-only").exit_code == 0
