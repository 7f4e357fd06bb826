"""Images and video through the host's own front end and model engine, against Transformers' Qwen3.5."""

import contextlib
import types
from unittest import mock

import httpx
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from tests.fixtures import edited, expected, made, media, relative_error
from tests.fixtures.deep import deep, media_oracle
from tests.host import releases
from tests.host.conftest import HostProcess, RemoteError, Server
from tests.host.scenarios import Capturable, batch_errors, largest, loaded, serving, smallest, start, within
from tests.reference import transformers_logits

ON = {"TRTLLM_QWEN35_VISION": "1"}
VLMS = ["dense-vlm-bf16", "moe-vlm-bf16"]


def request_of(case):
    text, images, videos = media.CASES[case]
    given = {"image": images, "video": videos}
    return {"prompt": text, "multi_modal_data": {kind: items for kind, items in given.items() if items}}


def _admit(engine, key, folder, case):
    """Returns the prompt, the tokens that follow it, and the oracle's logits for both."""
    from tensorrt_llm import SamplingParams

    ids, extra = engine.llm.input_processor(request_of(case), SamplingParams())
    prompt, reply, logits = media_oracle(folder, case)
    assert ids == prompt
    engine.attach(key, extra["multimodal_data"])
    return ids, reply[:-1], logits


def _alone(engine, folder, case, chunk=None):
    ids, reply, logits = _admit(engine, case, folder, case)
    cuts = [ids[begin : begin + (chunk or len(ids))] for begin in range(0, len(ids), chunk or len(ids))]
    prefill = torch.cat([engine.step({case: cut}, as_context={case})[case] for cut in cuts])
    decode = torch.cat([engine.step({case: [token]})[case] for token in reply])
    engine.free(case)
    return {
        f"{case} prefill {chunk}": relative_error(prefill, logits[: len(ids)]),
        f"{case} decode {chunk}": relative_error(decode, logits[len(ids) :]),
    }


def _beside_text(engine, folder):
    """Token-id prompts, which come with no mRoPE data, before, between and after prompts that have it."""
    (text,), (text_logits,) = (tensor for tensor in expected(folder))
    one, one_reply, one_logits = _admit(engine, "one", folder, "two-images")
    two, two_reply, two_logits = _admit(engine, "two", folder, "video")
    steps = [
        engine.step({"early": text[:9], "one": one}),
        engine.step({"late": text[:5], "two": two, "early": text[9:10], "one": one_reply[:1]}),
        engine.step({"early": text[10:11], "two": two_reply[:1], "late": text[5:6], "one": one_reply[1:2]}),
    ]
    errors = {}
    for key, logits in {
        "early": text_logits,
        "late": text_logits,
        "one": one_logits,
        "two": two_logits,
    }.items():
        joined = torch.cat([step[key] for step in steps if key in step])
        errors[f"batch {key}"] = largest(relative_error(a, b) for a, b in zip(joined, logits, strict=False))
        engine.free(key)
    return errors


def _errors(folder, **options):
    with loaded(folder, ON, **options) as engine:
        errors = _beside_text(engine, folder) | _alone(engine, folder, "video-then-image", chunk=23)
        for case in ("one-image", "two-images", "video"):
            errors |= _alone(engine, folder, case)
        print("largest error", largest(errors.values()))
        return errors


@pytest.mark.parametrize(("name", "backend"), list(zip(VLMS, ["TRTLLM", "VANILLA"], strict=True)))
def test_image_and_video_logits(host, name, backend):
    errors = host.call(_errors, deep(name), attn_backend=backend)
    assert within(errors), errors


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_image_logits_in_parallel(two_ranks, layout):
    for errors in two_ranks.call(_errors, deep(VLMS[0]), **{layout: 2}):
        assert within(errors), errors


def test_image_logits_in_bf16(host):
    errors = host.call(_errors, deep(VLMS[0]), dtype="auto")
    assert smallest(errors.values()) > 1e-3 and within(errors, 0.05), errors


def _text_errors(folder, ids, logits):
    with loaded(folder, ON) as engine:
        return batch_errors(engine, ids, logits), hasattr(engine.model, "visual")


@pytest.mark.parametrize("name", ["dense-vlm-nvfp4-kv", "moe-vlm-recipe"])
def test_text_is_the_same_with_images_switched_on(host, name):
    errors, has_tower = host.call(_text_errors, made(name), *expected(made(name)))
    assert has_tower and within(errors), errors


def test_yarn_holds_with_images_switched_on(host, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = edited(made(VLMS[0]), tmp_path, lambda c: c["text_config"]["rope_parameters"].update(yarn))
    ids, logits = transformers_logits(folder)
    assert relative_error(logits, expected(folder)[1]) > 1e-3
    errors, _ = host.call(_text_errors, folder, ids, logits)
    assert within(errors), errors


def _after_a_pause(folder):
    with loaded(folder, ON) as engine:
        ids, reply, logits = _admit(engine, 0, folder, "one-image")
        data = engine.prepare({0: ids}).keywords["multimodal_params"][0].multimodal_data
        engine.free(0)
        engine.attach(1, data)
        return relative_error(engine.step({1: ids + reply})[1], logits)


def test_image_request_that_is_computed_again_with_its_reply(host):
    assert host.call(_after_a_pause, deep(VLMS[0])) < 1e-4


def _captured_and_replayed(folder):
    """The host's own capture and replay. The graph is a double that runs the model on the captured inputs."""
    from tensorrt_llm._torch.pyexecutor import cuda_graph_runner

    from tests.host.rig.engine import Inputs

    with loaded(folder, ON, attn_backend="TRTLLM") as engine:
        runner, key, seen = engine.model_engine.cuda_graph_runner, (2, 0, False), types.SimpleNamespace()

        def forward(keywords):
            with Capturable() as seen.mode:
                seen.logits = engine.forward(Inputs(keywords, {"image": 1, "text": 1}, None))
            seen.keywords = keywords

        engine.step({0: [1], 1: [1]})
        with (
            mock.patch.object(torch.cuda, "CUDAGraph") as graph,
            mock.patch.object(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext()),
            mock.patch.object(cuda_graph_runner, "make_weak_ref"),
            torch.inference_mode(),
        ):
            runner.capture(key, forward, engine.prepare({0: [1], 1: [1]}).keywords)
            forbidden, graph.return_value.replay = seen.mode.forbidden, lambda: forward(seen.keywords)
            ids, reply, logits = _admit(engine, "image", folder, "two-images")
            (text,), (text_logits,) = expected(folder)
            engine.step({"image": ids, "text": text[:7]})
            runner.replay(key, engine.prepare({"image": reply[:1], "text": text[7:8]}).keywords)
        errors = [relative_error(seen.logits["image"], logits[len(ids)])]
        return forbidden, [*errors, relative_error(seen.logits["text"], text_logits[7])]


def test_image_model_in_graph_capture_and_replay(host):
    forbidden, errors = host.call(_captured_and_replayed, deep(VLMS[0]))
    assert forbidden == [] and all(error < 1e-4 for error in errors), errors


def _generate(folder, request, env):
    from tensorrt_llm import SamplingParams

    with serving(folder, env) as llm:
        output = llm.generate(request, SamplingParams(max_tokens=6, ignore_eos=True))
        return output.prompt_token_ids, list(output.outputs[0].token_ids)


def test_video_and_image_as_the_hosts_loaders_give_them(host):
    def tensor(image):
        return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255

    request = request_of("video-then-image")
    request["multi_modal_data"] = {"image": [tensor(media.SMALL)], "video": [list(map(tensor, media.FRAMES))]}
    assert (
        host.call(_generate, deep(VLMS[1]), request, ON)
        == media_oracle(deep(VLMS[1]), "video-then-image")[:2]
    )


@pytest.mark.parametrize(
    ("name", "env", "reason"),
    [("dense-vlm-bf16", {}, "TRTLLM_QWEN35_VISION=1"), ("dense-text-fp8", ON, "text-only")],
)
def test_image_is_refused_not_dropped(host, name, env, reason):
    with pytest.raises(RemoteError, match=f"media-refused.*{reason}"):
        host.call(_generate, made(name), request_of("one-image"), env)
    with pytest.raises(RemoteError, match=f"media-refused.*{reason}"):
        host.call(_generate, made(name), {"prompt": "Hi", "messages": media.chat_messages()}, env)


def _image_for_a_text_worker(folder):
    with loaded(folder) as engine:
        assert not hasattr(engine.model, "visual")
        engine.attach(0, {"mrope_config": {}})
        engine.step({0: [1, 2]})


def test_image_that_reaches_a_worker_without_the_switch(host):
    with pytest.raises(RemoteError, match="on every node"):
        host.call(_image_for_a_text_worker, made(VLMS[0]))


def test_image_tower_with_a_missing_tensor_stops_only_a_start_that_needs_it(host, tmp_path):
    folder = edited(made(VLMS[0]), tmp_path, tensors=lambda t: t.pop("model.visual.merger.norm.bias"))
    host.call(start, folder)
    with pytest.raises(RemoteError, match=r"tensor-missing.*visual\.merger\.norm\.bias"):
        host.call(start, folder, env=ON)


@pytest.mark.slow
@releases.only_where(releases.has_own_qwen3_next_config)
def test_images_under_a_transformers_with_no_tower(tree):
    with HostProcess(tree, releases.OLDEST_TRANSFORMERS) as old, pytest.raises(RemoteError, match="too-old"):
        old.call(start, made(VLMS[0]), env=ON)


def post(server, messages):
    body = {"model": "any", "messages": messages, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120, trust_env=False)


def test_image_chat_through_trtllm_serve(tree, tmp_path):
    folder = deep(VLMS[0])
    prompt, reply, _ = media_oracle(folder, "chat")
    (tmp_path / "opts.yaml").write_text("dtype: float32\nmax_batch_size: 2\n")
    with Server(tree, folder, "--extra_llm_api_options", tmp_path / "opts.yaml", env=ON) as server:
        response = post(server, media.chat_messages())
        assert response.status_code == 200, response.text + server.log
        assert response.json()["usage"]["prompt_tokens"] == len(prompt)
        text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(reply)
        assert response.json()["choices"][0]["message"]["content"] == text
        assert (
            post(server, [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]).status_code == 200
        )
        for url, words in (("data:image/png;base64,AAAA", "could not be read"), ("", "has no url")):
            response = post(
                server, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            )
            assert (response.status_code, words in response.text) == (400, True), response.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "env", "reason"),
    [
        ("dense-vlm-bf16", [], {}, "TRTLLM_QWEN35_VISION=1"),
        pytest.param("dense-text-fp8", [], ON, "text-only", marks=pytest.mark.slow),
        pytest.param(
            "dense-vlm-bf16", ["--backend", "_autodeploy"], ON, "AutoDeploy", marks=pytest.mark.slow
        ),
    ],
)
def test_image_gets_http_400_with_the_reason(tree, name, flags, env, reason):
    with Server(tree, made(name), *flags, env=env) as server:
        response = post(server, media.chat_messages())
        assert (response.status_code, reason in response.text) == (400, True), response.text
        assert post(server, [{"role": "user", "content": "Hi"}]).status_code == 200
