"""Prompts served one after another, and their log-probabilities. This runs in a host process."""

import contextlib
import itertools
import random
import time
from typing import NamedTuple
from unittest import mock

from tests.host.scenarios import submits_requests
from tests.host.serving.soak import TIMEOUT
from tests.host.speculation.probes import speculating

BLOCK, STEP = 32, 128
SIZES = {"max_seq_len": 1024, "max_num_tokens": STEP, "kv_cache_config": {}, "enable_chunked_prefill": None}


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


class Reply(NamedTuple):
    prompt: list
    cached: int
    tokens: list
    logprobs: list
    """For each token of the reply, the likeliest tokens with their log-probabilities."""


def submit(llm, prompt, salt=None, **settings):
    from tensorrt_llm import SamplingParams

    params = SamplingParams(
        **{"max_tokens": 3, "ignore_eos": True, "detokenize": False, "logprobs": 20} | settings
    )
    return llm.generate_async(prompt, params, cache_salt=salt)


def replies_of(result):
    result.result(TIMEOUT)
    return [
        Reply(
            list(result.prompt_token_ids),
            result.cached_tokens,
            output.token_ids,
            [{token: found.logprob for token, found in place.items()} for place in output.logprobs],
        )
        for output in result.outputs
    ]


def ask(llm, prompt, salt=None):
    return replies_of(submit(llm, prompt, salt))[0]


def run(scenario, folder, *args, drafts=None, **options):
    """Calls `scenario` with an `LLM` on which neither reuse nor chunked prefill was asked for."""
    with speculating(folder, drafts, **SIZES | options) as llm:
        if submits_requests(llm):
            return scenario(llm, *args)


def in_turn(llm, prompts, salts=()):
    return [ask(llm, *pair) for pair in itertools.zip_longest(prompts, salts)]


def wait_until_idle(llm):
    deadline = time.monotonic() + TIMEOUT
    while llm._executor.engine.active_requests and time.monotonic() < deadline:
        time.sleep(0.02)


@contextlib.contextmanager
def before_each_step(llm, action):
    """`action` gets the active requests, on the loop's own thread."""
    executor = llm._executor.engine
    schedule = executor._schedule

    def act_and_schedule():
        action(list(executor.active_requests))
        return schedule()

    with mock.patch.object(executor, "_schedule", act_and_schedule):
        yield


@contextlib.contextmanager
def arriving_together(llm):
    """Holds the loop back while requests are queued."""
    is_held = [True]

    def hold(_):
        while is_held[0]:
            time.sleep(0.01)

    with before_each_step(llm, hold):
        occupier = submit(llm, [1], max_tokens=1)
        time.sleep(0.2)
        yield
        is_held[0] = False
    occupier.result(TIMEOUT)
