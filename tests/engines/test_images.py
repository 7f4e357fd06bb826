"""Images and video without a host: preprocessing, the tower and the embedded engine, against Transformers."""

import base64
import dataclasses
import io
import itertools
import json
import types

import openai
import pytest
import torch
import transformers
from PIL import ExifTags, Image

from tests.engines.test_embedded_server import serving
from tests.fixtures import edited, media, relative_error
from tests.fixtures.deep import deep, media_oracle
from trtllm_qwen35 import Qwen35Error, load_model, open_checkpoint
from trtllm_qwen35.api.conversation import Media
from trtllm_qwen35.api.media import MediaPolicy, read_media
from trtllm_qwen35.engines.embedded.runtime.vision import with_media
from trtllm_qwen35.hosts.adapters.tokenizer import load_tokenizer
from trtllm_qwen35.layers.media import prepare_prompt, with_limits
from trtllm_qwen35.layers.tower import embed_media, load_tower, tower_class

VLM = "dense-vlm-bf16"


@pytest.fixture(scope="module")
def prepare():
    config, tokenizer = open_checkpoint(deep(VLM)).vision.config, load_tokenizer(deep(VLM))
    return lambda text, limits=(), **given: prepare_prompt(
        text, given, with_limits(config, dict(limits)), tokenizer.encode
    )


@pytest.mark.parametrize("case", media.CASES)
@torch.no_grad()
def test_image_and_video_logits_on_the_embedded_engine(prepare, case):
    checkpoint, (text, images, videos) = open_checkpoint(deep(VLM)), media.CASES[case]
    config, model = checkpoint.vision.config, load_model(deep(VLM), torch.float32)
    tower = load_tower(checkpoint.vision, torch.float32, "cpu")
    prompt, (ids, reply, logits) = prepare(text, image=images, video=videos), media_oracle(deep(VLM), case)
    assert prompt.token_ids == ids
    with with_media(
        model, config, embed_media(tower, prompt.patches, prompt.grids), prompt.rows, prompt.positions
    ):
        steps = [model(torch.tensor([ids]))]
        for token in reply[:-1]:
            steps.append(model(torch.tensor([[token]]), past_key_values=steps[-1].past_key_values))
    assert relative_error(steps[0].logits, logits[: len(ids)]) < 1e-4
    assert relative_error(torch.cat([step.logits for step in steps[1:]], 1), logits[len(ids) :]) < 1e-4
    assert 4 * checkpoint.vision.num_parameters == sum(weight.nbytes for weight in tower.parameters())


def test_image_tower_that_is_stored_quantized(prepare, tmp_path):
    name = "model.visual.merger.linear_fc2.weight"

    def quantize(tensors):
        tensors.update(
            {name: (tensors[name] * 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}
        )

    prompt, outputs = prepare(media.IMAGE, image=[media.SMALL]), []
    for checkpoint in map(open_checkpoint, (deep(VLM), edited(deep(VLM), tmp_path, tensors=quantize))):
        tower = load_tower(checkpoint.vision, torch.float32, "cpu")
        outputs.append(embed_media(tower, prompt.patches, prompt.grids))
    assert 0 < relative_error(*outputs) < 2**-4  # FP8 has three bits of mantissa


def test_video_with_its_frames_times(prepare):
    """As later hosts load one."""
    video = types.SimpleNamespace(
        frames=media.FRAMES[:4], metadata={"fps": 10, "frames_indices": [0, 20, 40, 60]}
    )
    text = load_tokenizer(deep(VLM)).decode(prepare(media.VIDEO, video=[video]).token_ids)
    assert text.startswith("<1.0 seconds><|vision_start|>") and "<|vision_end|><5.0 seconds>" in text


def test_image_size_can_be_limited_by_the_request(prepare):
    assert len(prepare(media.IMAGE, {"max_pixels": 512}, image=[media.LARGE]).rows) == 512 // 8**2 - 2


@pytest.mark.parametrize(
    ("text", "given", "words"),
    [
        ("none", {"image": [media.SMALL]}, "0 image placeholders, and the request 1"),
        (media.IMAGE * 2, {"image": [media.SMALL]}, "2 image placeholders"),
        (media.IMAGE + "<|image_pad|>", {"image": [media.SMALL]}, "stray"),
        (media.IMAGE, {"image": [None]}, "could not be read"),
        (media.IMAGE, {"image": [torch.full((3, 8, 8), 255.0)]}, "could not be read"),
        (media.VIDEO, {"video": [[]]}, "could not be read"),
        (media.IMAGE, {"image": [media.picture(0, 402, 2)]}, "more than 200 to 1"),
        (media.IMAGE, {"image": [media.SMALL], "audio": [b""]}, "takes no audio"),
        (media.IMAGE, {"image": [media.SMALL], "limits": {"fps": 3}}, "has fps=3"),
    ],
)
def test_image_request_that_is_wrong(prepare, text, given, words):
    with pytest.raises(Qwen35Error, match=words):
        prepare(text, **given)


def test_image_settings_as_transformers_5_saves_them(tmp_path):
    before = open_checkpoint(deep(VLM)).vision.config
    folder = edited(deep(VLM), tmp_path)
    (folder / "processor_config.json").write_text(json.dumps({"video_processor": {"image_mean": [0, 0, 1]}}))
    after = open_checkpoint(folder).vision.config
    assert after.video.mean == (0, 0, 1) and dataclasses.replace(after, video=before.video) == before


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="the tower needs Transformers 5")
def test_image_chat_on_the_embedded_server(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_QWEN35_VISION", "1")
    prompt, reply, _ = media_oracle(deep(VLM), "chat")
    # The model is random, so BF16 rounding could turn its near ties.
    folder = edited(deep(VLM), tmp_path / "model", lambda c: c["text_config"].update(dtype="float16"))
    with serving(folder, tmp_path) as client:
        before = client.reply("Hi", max_tokens=4)
        api = openai.OpenAI(base_url=f"http://127.0.0.1:{client.port}/v1", api_key="none", max_retries=0)
        answer = api.chat.completions.create(
            model="any", messages=media.chat_messages(), max_tokens=len(reply), temperature=0
        )
        assert answer.usage.prompt_tokens == len(prompt)
        assert answer.choices[0].message.content == load_tokenizer(deep(VLM)).decode(reply)
        assert client.reply("Hi", max_tokens=4) == before
        for part, words in (
            (
                {"type": "image_url", "image_url": {"url": str(tmp_path / "server.log")}},
                "--allowed_local_media_path",
            ),
            ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "could not be read"),
            (
                {"type": "message", "content": media.chat_messages()[0]["content"]},
                "messages.0.content.0.type",
            ),
            (
                {"type": "image_url", "image_url": {"url": media.data_url(media.TINY), "detail": "low"}},
                "detail",
            ),
            ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}, "video_url"),
        ):
            status, text = client.chat([part])
            assert (status, words in text) == (400, True), text


def test_a_photo_is_turned_upright():
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 32)).save(file, "JPEG", exif=exif)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    assert read_media([Media("image", url)], MediaPolicy())["image"][0].size == (32, 64)


@torch.no_grad()
def test_the_estimate_covers_the_towers_activations():
    """At the released models' widths, with four images that are each as large as may be."""
    config = open_checkpoint(deep(VLM)).vision.config
    sizes = {"depth": 2, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    tower = dataclasses.replace(config.tower, **sizes)
    limit = dataclasses.replace(config.image, max_pixels=512 * 512)
    estimate = 2 * dataclasses.replace(config, tower=tower, image=limit, video=limit).activation_values
    cls = tower_class()
    settings = cls.config_class(**dataclasses.asdict(tower), deepstack_visual_indexes=[])
    model = cls._from_config(settings, dtype=torch.bfloat16, attn_implementation="sdpa")
    patches, grids = torch.zeros(4 * 1024, 1536), torch.tensor([[1, 32, 32]] * 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        embed_media(model, patches, grids)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    assert 0.5 < peak / estimate <= 1
