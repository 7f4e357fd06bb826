"""A seeded load for an `LLM` with the host's serving loop. It runs inside a host process."""

import asyncio
import contextlib
import random
import time
from typing import NamedTuple

CLIENTS = 8
TIMEOUT = 120


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int
    cancel_after: int | None
    """The number of tokens after which its client leaves. At 0, the prompt may be half read."""


def jobs(count, seed=0):
    """A third have a prompt of one token, or one whose last chunk may be.

    The first eight meet in a way that chance seldom brings: one token goes ahead of longer prompts, and the
    last prompt is half read while the others fill every slot.
    """
    rng = random.Random(seed)
    made = [Job(rng.choices(range(256), k=length), 8, None) for length in (1, 2, 2, 2, 3, 3, 3, 24)]
    while len(made) < count:
        length = rng.choice([rng.choice([1, 1, 17, 33, 49]), rng.randint(2, 28), rng.randint(18, 110)])
        max_tokens = rng.randint(1, 12)
        cancel_after = rng.randrange(max_tokens) if rng.random() < 0.2 else None
        made.append(Job(rng.choices(range(256), k=length), max_tokens, cancel_after))
    return made


def submit(llm, job):
    from tensorrt_llm import SamplingParams

    params = SamplingParams(max_tokens=job.max_tokens, ignore_eos=True, detokenize=False)
    return llm.generate_async(job.prompt, params, streaming=job.cancel_after is not None)


def alone(llm, jobs):
    """Each job's whole reply, served with nothing else."""
    return [submit(llm, job._replace(cancel_after=None)).result(TIMEOUT).outputs[0].token_ids for job in jobs]


async def _reply(llm, job):
    result = submit(llm, job)
    if job.cancel_after == 0:
        await asyncio.sleep(0.05)
        result.abort()  # the host never answers one that was still queued
        return []
    async for _ in result:
        if len(result.outputs[0].token_ids) == job.cancel_after:
            result.abort()
    return result.outputs[0].token_ids


async def _first_difference(llm, jobs, replies):
    queue, differences = iter(enumerate(zip(jobs, replies, strict=True))), []

    async def client():
        for number, (job, wanted) in queue:
            tokens = await asyncio.wait_for(_reply(llm, job), TIMEOUT)
            if job.cancel_after is not None:
                wanted = wanted[: max(len(tokens), job.cancel_after)]
            if tokens != wanted:
                differences.append(f"job {number}, with {len(job.prompt)} tokens: {tokens}, not {wanted}")
            if differences:
                return

    # The loop is paused, on a host that can do that, so that the first jobs arrive in one step.
    with getattr(llm._executor.engine, "control_action", contextlib.nullcontext)():
        clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
        await asyncio.sleep(0.1)
    await clients
    while llm._executor.engine.active_requests:  # those that were left still answer into this event loop
        await asyncio.sleep(0.1)
    return differences[0] if differences else None


def first_difference(llm, jobs, replies):
    """Serve the jobs from several clients at once. None if each gets its reply, or the start of it."""
    return asyncio.run(_first_difference(llm, jobs, replies))


def held_resources(llm):
    """What the idle executor still holds for requests, apart from the one that pads CUDA graphs."""
    from tensorrt_llm._torch.pyexecutor.cuda_graph_runner import CUDA_GRAPH_DUMMY_REQUEST_ID
    from tensorrt_llm._torch.pyexecutor.resource_manager import ResourceManagerType

    time.sleep(0.5)  # it frees them just after it has answered
    executor = llm._executor.engine
    cache = executor.kv_cache_manager
    slots = executor.resource_manager.get_resource_manager(ResourceManagerType.SEQ_SLOT_MANAGER)
    held = {*cache.impl.lengths, *getattr(cache, "mamba_cache_index", ()), *slots.slot_manager.slot_mapping}
    return held - {CUDA_GRAPH_DUMMY_REQUEST_ID}
