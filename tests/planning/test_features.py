"""What is refused about images, several GPUs and speculation, before any host is involved."""

import pytest
import torch

from tests.fixtures import edited, made
from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.checks.requests import vision
from trtllm_qwen35.engines.native.checks.state import native_drafting
from trtllm_qwen35.engines.selection import make_plan
from trtllm_qwen35.engines.trtllm.checks.parallel import sizes
from trtllm_qwen35.engines.trtllm.checks.speculation import saving_states
from trtllm_qwen35.hosts.capabilities import capabilities_of
from trtllm_qwen35.hosts.options.values import Backend, Options
from trtllm_qwen35.hosts.releases import Release
from trtllm_qwen35.planning.target import Switches, Target

VLM, TEXT = "moe-vlm-bf16", "dense-text-fp8"


def found(check, folder, backend=Backend.PYTORCH, **options):
    target = Target(
        backend, None, Options(**options), Switches(vision=True), capabilities_of(Release.parse("1.4.0"))
    )
    return "\n".join(map(str, check(make_plan(open_checkpoint(folder), target))))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp_size": 4}, "does not divide linear_num_key_heads"),
        ({"pp_size": 5}, "more than the 4 layers"),
        ({"tp_size": 2, "ep_size": 5}, "does not divide 12 experts"),
    ],
)
def test_parallel_sizes_that_do_not_fit(options, words):
    assert words in found(sizes, made(VLM), **options)
    assert not found(sizes, made(VLM), tp_size=2, ep_size=2, pp_size=4)


def test_eagle3_states_are_saved_by_the_pytorch_backend_only():
    assert not found(saving_states, made(VLM), speculation="SaveState", captured_layers=(0, 3))
    assert "no layer 4" in found(saving_states, made(VLM), speculation="SaveState", captured_layers=(0, 4))
    assert "capture-unsupported" in found(
        saving_states, made(VLM), Backend.AUTODEPLOY, speculation="SaveState"
    )


def test_on_a_native_host_mtp_needs_its_tensors_and_a_draft_is_not_read():
    assert not found(native_drafting, made(VLM), speculation="MTP")
    assert "error[mtp-missing]" in found(native_drafting, made(TEXT), speculation="MTP")
    assert "note[not-checked]" in found(native_drafting, made(VLM), speculation="Eagle3")


def test_images_switched_on_where_they_cannot_work():
    assert not found(vision, made(VLM))
    assert "text-only" in found(vision, made(TEXT), Backend.TRANSFORMERS)
    assert "AutoDeploy serves text only" in found(vision, made(VLM), Backend.AUTODEPLOY)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"tensors": lambda t: t.pop("model.visual.pos_embed.weight")}, "lacks visual.pos_embed.weight"),
        (
            {"tensors": lambda t: t.update({"model.visual.x.weight": torch.ones(1)})},
            "no place for model.visual.x",
        ),
        ({"config": lambda c: c["vision_config"].update(patch_size=8)}, "error[tensor-misshapen]"),
        ({"config": lambda c: c["vision_config"].update(depth="1")}, "depth is '1'"),
        ({"config": lambda c: c["vision_config"].update(deepstack_visual_indexes=[0])}, "deepstack"),
        ({"config": lambda c: c.pop("vision_config")}, "vision_config is None"),
        ({"config": lambda c: c.update(image_token_id=9999)}, "image_token_id is 9999"),
    ],
)
def test_image_tower_that_does_not_match_its_config(tmp_path, edit, words):
    assert words in found(vision, edited(made(VLM), tmp_path, **edit))
