import contextlib
import sys

import httpx
import torch

from trtllm_qwen35 import open_checkpoint
from trtllm_qwen35.commands.selftest.server_process import running
from trtllm_qwen35.engines.llama_cpp.convert import convert_to_gguf
from trtllm_qwen35.engines.llama_cpp.launch import NO_PROMPT_CACHE


def to_gguf(folder, out, text_only=False):
    return convert_to_gguf(open_checkpoint(folder), out, text_only=text_only)


def serving(folder, *flags):
    command = [sys.executable, "-m", "trtllm_qwen35", "serve", str(folder), "--backend", "llama.cpp"]
    return running([*command, *map(str, flags)], 240)


@contextlib.contextmanager
def serving_file(file, *flags):
    command = ["llama-server", "--model", str(file), "--ctx-size", "1024", *map(str, flags)]
    with running(command, 240) as server:
        yield server


def post(server, route, **body):
    answer = httpx.post(server.url + route, json=body, timeout=120, trust_env=False)
    assert answer.status_code == 200, answer.text
    return answer.json()


def logprobs_of(file, ids, vocabulary, places):
    """What llama.cpp gives for the token after each of the places, `[places, vocabulary]`."""
    result = torch.full((len(places), vocabulary), torch.nan)
    with serving_file(file, *NO_PROMPT_CACHE) as server:
        for row, place in zip(result, places, strict=True):
            # A token that is no whole character would come back without its probabilities.
            request = {"n_predict": 1, "n_probs": vocabulary, "grammar": 'root ::= "a"'}
            reply = post(server, "/completion", prompt=ids[: place + 1].tolist(), **request)
            for token in reply["completion_probabilities"][0]["top_logprobs"]:
                row[token["id"]] = token["logprob"]
    return result
