"""MTP on prompts with images: the head reads their embeddings, at their mRoPE positions."""

import pytest
import torch

from tests.fixtures import media, relative_error
from tests.fixtures.deep import deep, media_oracle
from tests.host.pytorch.test_images import ON, request_of
from tests.host.scenarios import largest
from tests.host.speculation import probes, references
from tests.host.speculation.test_steps import DENSE, K

CASE = "two-images"


def _serve(folder, settings, length, **options):
    """The reply, and the drafts' logits unless `options` lets steps overlap."""
    from tensorrt_llm import SamplingParams

    with probes.speculating(folder, settings, env=ON, max_seq_len=256, **options) as llm:
        observer = probes.Observer(llm._executor.engine.model_engine) if options else None
        beside = probes.soak.submit(llm, probes.JOBS[1])
        reply = llm.generate(
            request_of(CASE), SamplingParams(max_tokens=length, ignore_eos=True), use_tqdm=False
        )
        beside.result()
        return reply.outputs[0].token_ids, observer and observer.seen.draft_logits


@torch.no_grad()
def draft_logits(model, head, tokens):
    from tests.fixtures.deep_build import Qwen2VLImageProcessorPil, processor_settings

    pixels = Qwen2VLImageProcessorPil(**processor_settings(media.IMAGE_PIXELS))(
        media.CASES[CASE][1], return_tensors="pt"
    )
    ids, given = torch.tensor([tokens]), {}
    with model.model.language_model.register_forward_pre_hook(
        lambda _, args, kwargs: given.update(kwargs), with_kwargs=True
    ):
        kinds = (ids == model.config.image_token_id).int()
        states = model.model(ids, mm_token_type_ids=kinds, use_cache=False, **pixels).last_hidden_state[
            :, :-1
        ]
    embeddings, positions, rows = given["inputs_embeds"][:, 1:], given["position_ids"][-3:, :, :-1], []
    for _ in range(K):
        own, logits = head(states, embeddings, model.lm_head, positions)
        rows.append(logits[0, -1])
        states = torch.cat((states, own[:, -1:]), dim=1)
        embeddings = torch.cat((embeddings, model.get_input_embeddings()(logits[:, -1:].argmax(-1))), dim=1)
        positions = torch.cat((positions, positions[..., -1:] + 1), dim=2)
    return torch.stack(rows)


def test_the_heads_logits(host):
    from transformers import Qwen3_5ForConditionalGeneration

    folder = deep(DENSE)
    prompt, wanted, _ = media_oracle(folder, CASE)
    reply, drafts = host.call(_serve, folder, probes.mtp(K), len(wanted), **probes.STEP_BY_STEP)
    assert reply == wanted
    model = Qwen3_5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    head = references.mtp_head(folder, model.config.text_config)
    steps = [(*prompt, *reply[:length]) for length in range(1, len(reply))]
    assert (
        largest(relative_error(drafts[tokens], draft_logits(model, head, tokens)) for tokens in steps) < 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3", "ngram"])
def test_replies_in_graphs(host, method):
    _, wanted, _ = media_oracle(deep(DENSE), CASE)
    assert host.call(_serve, deep(DENSE), references.settings_of(method, K), len(wanted))[0] == wanted
