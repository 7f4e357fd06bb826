import pytest
import torch

from tests.fixtures import NAMES, SHARED_NAMES, edited, expected, made, relative_error, shared
from tests.formats.checkpoints import OTHERS, other
from tests.reference import transformers_logits
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.commands.smoke import reference
from trtllm_qwen35.commands.smoke.packing import pack


def logits_of(folder, *sequences):
    model, packing = reference.Reference(open_checkpoint(folder)), pack(sequences)
    logits = torch.cat(list(model.logits(model.final_states(packing))))
    return [logits[rows] for rows in packing.rows]


def error_of(folder, ids, logits):
    return relative_error(logits_of(folder, ids[0].tolist())[0], logits)


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_the_oracles(name, monkeypatch):
    assert error_of(made(name), *expected(made(name))) < 1e-5
    # As at real size: weights in several tiles, and logits in several runs.
    monkeypatch.setattr(reference, "_TILE_ELEMENTS", 1)
    monkeypatch.setattr(reference, "_LOGIT_ELEMENTS", 272 * 30)
    assert error_of(made(name), *expected(made(name))) < 1e-5


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_logits_of_older_exports_are_the_oracles(name, monkeypatch):
    monkeypatch.setattr(reference, "_TILE_ELEMENTS", 1)
    assert error_of(shared(name), *expected(shared(name))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_logits_of_other_quantizers_exports_are_the_oracles(name, monkeypatch):
    monkeypatch.setattr(reference, "_TILE_ELEMENTS", 1)
    assert error_of(other(name), *expected(other(name))) < 1e-5


def test_yarn_is_transformers(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    source = made("dense-text-fp8")
    folder = edited(source, tmp_path, config=lambda config: config["rope_parameters"].update(yarn))
    assert error_of(folder, *transformers_logits(folder)) < 1e-5
    assert error_of(folder, *expected(source)) > 1e-3


def test_sequences_share_their_beginning_and_nothing_else():
    folder = made("moe-vlm-bf16")
    ids, logits = expected(folder)
    whole = ids[0].tolist()
    sequences = [[*whole[:30], 1, 2, 3], whole, whole[:1], whole[5:40]]
    assert len(pack(sequences).tokens) == 70 + 3 + 35
    forked, same, one, shifted = logits_of(folder, *sequences)
    assert relative_error(same, logits) < 1e-5 and relative_error(one, logits[0, 0]) < 1e-5
    assert relative_error(forked, logits_of(folder, sequences[0])[0]) < 1e-5
    assert relative_error(shifted, logits_of(folder, sequences[3])[0]) < 1e-5


def test_only_routed_experts_are_read(monkeypatch):
    names, read = [], reference.encoded
    monkeypatch.setattr(reference, "encoded", lambda w, *rest: names.append(w.name) or read(w, *rest))
    logits_of(made("moe-text-nvfp4"), [7])
    assert len(names) == len(set(names))
    assert sum(".experts." in name for name in names) == 4 * 3 * 3  # layers, top k, projections
