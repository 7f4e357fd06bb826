"""Our API on a thread of the test's own process."""

import asyncio
import contextlib
import json
import socket
import threading

import httpx
import openai
import torch
import uvicorn

from trtllm_qwen35 import load_model, open_checkpoint
from trtllm_qwen35.api.generator import Generator, Output, Prompt, Token
from trtllm_qwen35.api.routes import make_app
from trtllm_qwen35.api.service import Service
from trtllm_qwen35.checkpoint.generation_config import read_generation_config
from trtllm_qwen35.engines.embedded.runtime.conversation import Conversation, continues_prompts
from trtllm_qwen35.engines.embedded.runtime.generator import EmbeddedGenerator
from trtllm_qwen35.reuse.turns import Headers
from trtllm_qwen35.sampling.vocabulary import Vocabulary, VocabularySource


def vocabulary_of(folder):
    checkpoint = open_checkpoint(folder)
    return Vocabulary(VocabularySource(str(folder), checkpoint.config.vocab_size, checkpoint.stop_token_ids))


class Dictated(Generator):
    """An engine that writes `reply`, `stride` tokens at a step, and remembers what it was asked."""

    context_length, longest_prompt, default_max_tokens = 4096, 4095, 1024

    def __init__(self, folder, reply="", stride=1):
        self.vocabulary, self.reply, self.stride = vocabulary_of(folder), reply, stride
        self.media_refusals, self.generation, self.media = {}, None, None

    @property
    def prompt(self):
        return self.vocabulary.decode(self.generation.prompt.token_ids)

    def prepare_media(self, text, media, encode):
        self.media = media
        return Prompt(encode(text))

    async def generate(self, generation, http_request):
        self.generation = generation
        ids = [*self.vocabulary.encode(self.reply), self.vocabulary.stop_tokens[0]]
        for step, start in enumerate(range(0, len(ids), self.stride), 1):
            await asyncio.sleep(0)
            yield Output([Token(token) for token in ids[start : start + self.stride]], step)


def service_of(folder, generator=None, template=None, model=None):
    """On the embedded engine in float32, unless a generator is given."""
    vocabulary = vocabulary_of(folder)
    if generator is None:
        model, context = (
            model or load_model(folder, torch.float32),
            open_checkpoint(folder).config.longest_context,
        )
        conversation = (
            Conversation(model, Headers.of(vocabulary.encode), 8) if continues_prompts(model) else None
        )
        generator = EmbeddedGenerator(model, vocabulary.source, context, "images are off", conversation)
    template = template or vocabulary.chat_template
    return Service("served", generator, vocabulary, read_generation_config(folder), template)


@contextlib.contextmanager
def serving(*args, **kwargs):
    """Yields the server's URL. The arguments are those of `service_of`."""
    server = uvicorn.Server(uvicorn.Config(make_app(service_of(*args, **kwargs)), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)


def post(url, route, **body):
    return httpx.post(f"{url}/v1/{route}", json=body, timeout=120, trust_env=False)


def get(url, path):
    return httpx.get(url + path, timeout=120, trust_env=False)


def events_of(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
