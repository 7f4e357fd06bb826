"""The host's serving loop with speculation, and what happens in its steps. This runs in a host process."""

import collections
import contextlib
import itertools
import random
from dataclasses import dataclass, field

import torch

from tests.host.scenarios import serving, submits_requests
from tests.host.serving import soak

JOBS = [
    soak.Job(random.Random(n).choices(range(256), k=n), new, None)
    for n, new in ((1, 13), (9, 14), (33, 5), (70, 12))
]
# Most prompts take several steps, so that their chunks run beside other requests' drafts.
CHUNKED = {
    "max_seq_len": 128,
    "max_num_tokens": 32,
    "enable_chunked_prefill": True,
    "kv_cache_config": {"tokens_per_block": 16},
}
STEP_BY_STEP = {"disable_overlap_scheduler": True, "cuda_graph_config": None}


def mtp(k):
    return {"decoding_type": "MTP", "num_nextn_predict_layers": k}


def eagle3(k, draft):
    return {"decoding_type": "Eagle", "max_draft_len": k, "speculative_model_dir": str(draft)}


def ngram(k):
    return {"decoding_type": "NGram", "max_draft_len": k, "max_matching_ngram_size": 2}


@contextlib.contextmanager
def speculating(folder, settings, change=contextlib.nullcontext, **options):
    """`settings` is a `speculative_config` as an options file has it, or None. `change` plants a fault."""
    from tensorrt_llm.llmapi.llm_args import DecodingBaseConfig

    config = settings and DecodingBaseConfig.from_dict(dict(settings))
    options = CHUNKED | options
    if options["enable_chunked_prefill"] is None:
        del options["enable_chunked_prefill"]
    with change(), serving(folder, speculative_config=config, **options) as llm:
        yield llm


def together(llm, jobs):
    return [result.result(soak.TIMEOUT) for result in [soak.submit(llm, job) for job in jobs]]


def replies(folder, settings, jobs=JOBS, **options):
    with speculating(folder, settings, **options) as llm:
        if submits_requests(llm):
            return [result.outputs[0].token_ids for result in together(llm, jobs)]


@dataclass
class Seen:
    """Each key is all the tokens that a request had at the start of a step."""

    replies: list = field(default_factory=list)
    states: dict = field(default_factory=dict)
    """Every layer's convolution window and recurrent state."""
    draft_logits: dict = field(default_factory=dict)
    """Of the draft that was made after those tokens, [k, vocabulary]."""
    accepted: set = field(default_factory=set)
    """The numbers of tokens by which a request advanced in a step."""


class Observer:
    def __init__(self, engine, right_replies=()):
        self.seen, self._lengths, self._batch, self._drafts = Seen(), {}, [], {}
        self._right = [job.prompt + reply for job, reply in zip(JOBS, right_replies, strict=False)]
        self._right_drafts = collections.defaultdict(itertools.count)
        self._prepare, engine._prepare_tp_inputs = engine._prepare_tp_inputs, self.prepare
        worker = getattr(engine.model, "spec_worker", None)
        for name in {"draft_sampler", "draft_decoder"}.intersection(dir(worker)):
            self._choose_draft = getattr(worker, name)
            setattr(worker, name, self.choose_draft)

    def choose_draft(self, logits, *args):
        for request_id, row in zip(self._batch, logits, strict=True):
            self._drafts[request_id].append(row.clone())
        return self._choose_draft(logits, *args)

    def _force_draft(self, request, tokens):
        """Right in its first 0, 1, ... k tokens by turns, and wrong in the others."""
        k = len(request.py_draft_tokens)
        (whole,) = (
            whole
            for whole in self._right
            if whole[: request.py_prompt_len] == tokens[: request.py_prompt_len]
        )
        following, right = (
            [*whole[len(tokens) :], *[0] * k][:k],
            next(self._right_drafts[request.py_request_id]) % (k + 1),
        )
        request.py_draft_tokens = following[:right] + [token ^ 1 for token in following[right:]]

    def prepare(self, scheduled, cache, *args, **kwargs):
        for request in scheduled.generation_requests:
            request_id, tokens = request.py_request_id, list(request.get_tokens(0))
            slot, pools = cache.mamba_cache_index[request_id], (cache.get_conv_states, cache.get_ssm_states)
            self.seen.states[tuple(tokens)] = [
                pool(layer)[slot].clone() for layer in cache.mamba_layer_offsets for pool in pools
            ]
            if self._drafts[request_id]:
                self.seen.draft_logits[tuple(tokens)] = torch.stack(self._drafts[request_id])
            if request_id in self._lengths:
                self.seen.accepted.add(len(tokens) - self._lengths[request_id])
            self._lengths[request_id] = len(tokens)
            if self._right:
                self._force_draft(request, tokens)
        self._batch = [request.py_request_id for request in scheduled.all_requests()]
        self._drafts |= {request_id: [] for request_id in self._batch}
        return self._prepare(scheduled, cache, *args, **kwargs)


def observe(folder, settings, right_replies=(), **options):
    """Serves `JOBS`. Given their right replies, it replaces the drafts so that every count is accepted."""
    with speculating(folder, settings, **STEP_BY_STEP | options) as llm:
        observer = Observer(llm._executor.engine.model_engine, right_replies)
        if submits_requests(llm):
            observer.seen.replies = [result.outputs[0].token_ids for result in together(llm, JOBS)]
        return observer.seen


def state_bytes(llm):
    """Of every tensor that the cache holds for the linear-attention layers, with the replay's buffers."""
    engine = llm._executor.engine
    cache, method = engine.kv_cache_manager, engine.model_engine.model.speculation
    pools = vars(cache.mamba_cache) if hasattr(cache, "mamba_cache") else vars(cache)
    states = [
        value for value in pools.values() if isinstance(value, torch.Tensor) and value.is_floating_point()
    ]
    return sum(state.nbytes for state in states) + (method.state.replay.nbytes if method else 0)
