"""`smoke --url`: a running server against the checkpoint on disk."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ...checkpoint import Checkpoint
from ...checkpoint.files import Json
from ...findings import Finding, Qwen35Error, logger, note, refusal, warning
from ...reuse.index import LEAST_SAVING
from .agreement import LARGE_FAULT, Probe, Scorer
from .client import Client, Rejected
from .parsers import check_parsers
from .prompts import Prompt, Prompter
from .replies import Answer
from .report import Agreement, SmokeReport
from .samples import TOP_LOGPROBS, Sample, sample_of
from .speed import measure_speed
from .verdicts import ALONE, CONCURRENT, LONG, WARM, judge

# These fields ask vLLM and TensorRT-LLM for token ids. Other servers refuse them, or ignore them.
_ASKING_FOR_IDS: tuple[Json, ...] = ({"return_token_ids": True}, {"detokenize": False})
_ASKING_FOR_LOGPROBS: tuple[Json, ...] = ({"logprobs": TOP_LOGPROBS}, {"logprobs": 1})
_TRIAL_TOKENS, _MOST_REPLIES = 2, 64
LONG_REPLY_TOKENS = 8  # after these, a lost state has mostly been rebuilt


def _has_the_models_logprobs(answer: Answer) -> bool:
    """Whether log-probabilities are the model's, and not the sampler's, in which a greedy token's is 0."""
    return any(token.logprob for token in answer.tokens)


class _Sampler:
    def __init__(self, client: Client, prompter: Prompter, trial: Prompt) -> None:
        self._client, self._prompter, self._trial = client, prompter, trial
        self.extras: Json = {}
        client.complete(trial.text, 1)  # a fault that has nothing to do with these fields shows here
        self._keep_first_that_works(_ASKING_FOR_IDS, lambda answer: bool(answer.token_ids))
        self._keep_first_that_works(_ASKING_FOR_LOGPROBS, _has_the_models_logprobs)
        self._takes_salt = False
        with contextlib.suppress(Rejected):
            client.complete(trial.text, 1, cache_salt=secrets.token_hex(8))
            self._takes_salt = True

    def new_salt(self) -> Json:
        """A prompt with a salt of its own reuses no earlier one, on a server that honours the field."""
        return {"cache_salt": secrets.token_hex(8)} if self._takes_salt else {}

    def _keep_first_that_works(self, spellings: Sequence[Json], works: Callable[[Answer], bool]) -> None:
        for spelling in spellings:
            with contextlib.suppress(Rejected):
                if works(self._client.complete(self._trial.text, _TRIAL_TOKENS, **self.extras, **spelling)):
                    self.extras |= spelling
                    return

    def one(self, prompt: Prompt, max_tokens: int, *, salt: Json | None = None) -> Sample:
        answer = self._client.complete(prompt.text, max_tokens, **self.extras, **salt or {})
        sample = sample_of(prompt, answer, self._prompter)
        if len(sample.tokens) > 4 * max_tokens + 64:  # far more than encoding the text again could add
            message = f"the server sends {len(sample.tokens)} tokens when asked for {max_tokens}"
            raise refusal("server-malformed", message, "it must honour max_tokens", self._client.url)
        return sample

    def together(self, requests: Sequence[tuple[Prompt, int]]) -> list[Sample]:
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.one(*request, salt=self.new_salt()), requests))


def _long_samples(
    sampler: _Sampler, prompts: Sequence[Prompt], findings: list[Finding]
) -> dict[str, list[Sample]]:
    """Each prompt is sent cold. The longest ones are then sent again, while a server still holds them."""
    samples: dict[str, list[Sample]] = {LONG: [], WARM: []}
    for prompt in prompts:
        try:
            salt = sampler.new_salt()
            samples[LONG].append(sampler.one(prompt, LONG_REPLY_TOKENS, salt=salt))
            if prompt in prompts[-3:] and len(prompt.ids) > LEAST_SAVING:
                samples[WARM].append(sampler.one(prompt, LONG_REPLY_TOKENS, salt=salt))
        except Rejected as rejected:
            message = f"prompts from {len(prompt.ids)} tokens went untested: {rejected.findings[0].message}"
            findings.append(warning("long-prompt-refused", message, "set --long_prompt to what it takes"))
            break
    return samples


def _further_samples(
    sampler: _Sampler, prompter: Prompter, so_far: Agreement, max_tokens: int
) -> Iterator[Sample]:
    """Yields more samples: the smallest detectable fault falls with the square root of the token count."""
    wanted = min(
        2 * so_far.tokens * ((so_far.smallest_fault or 1) / LARGE_FAULT) ** 2, _MOST_REPLIES * max_tokens
    )
    tokens = so_far.tokens
    for prompt in prompter.further():
        if tokens < wanted:
            yield (sample := sampler.one(prompt, max_tokens))
            tokens += len(sample.logprobs)


def prove_server(
    checkpoint: Checkpoint,
    client: Client,
    question: str,
    *,
    max_tokens: int,
    long_prompt: int,
    parsers: bool,
    tolerance: float,
) -> SmokeReport:
    prompter = Prompter(checkpoint)
    short = prompter.short(question)
    if not short[0].ids:
        raise refusal("option-invalid", "the prompt has no tokens", "pass some text as the prompt")
    # The trial prompt is open-ended, so that no token is certain.
    sampler = _Sampler(client, prompter, short[-1])
    findings: list[Finding] = []
    if not sampler.extras:
        message = "the server gives no token ids, so its text was encoded again and scored where that is safe"
        findings.append(note("text-only", message))
    probes = {ALONE: [sampler.one(prompt, max_tokens) for prompt in short]}
    speed = None
    try:
        probes |= _long_samples(sampler, prompter.long(long_prompt), findings)
        # Long prompts go among the short ones, so that prefill and decoding share batches.
        requests = [(prompt, max_tokens) for prompt in short]
        requests += [(sample.prompt, LONG_REPLY_TOKENS) for sample in probes[LONG][-3:]]
        probes[CONCURRENT] = sampler.together(requests)
        if parsers and prompter.has_template:
            findings += check_parsers(client, prompter, question, max_tokens)
        # The server is warm by now, and the reference does not yet compete with it for the CPU.
        speed = measure_speed(client, prompter, max_tokens)
    except Qwen35Error as failed:  # what the server has said so far may tell why
        findings += failed.findings

    samples = [sample for group in probes.values() for sample in group]

    def score_with(further: list[Sample]) -> tuple[Scorer, list[Probe]]:
        scorer = Scorer(
            checkpoint, prompter, [*samples, *further], tolerance=tolerance, stated=client.rounding
        )
        groups = ((name, group) for name, group in probes.items() if group)
        return scorer, [
            scorer.probe(name, group, further if name == ALONE else None) for name, group in groups
        ]

    scorer, scored = score_with([])
    if scored[0].is_in_doubt and scored[0].agreement.logprob_error is not None:
        logger.info("asking for more replies, because a fault could hide in the rounding of these")
        with contextlib.suppress(Qwen35Error):  # The verdict is then that there is too little evidence.
            scorer, scored = score_with(
                list(_further_samples(sampler, prompter, scored[0].agreement, max_tokens))
            )
    reply = samples[0].answer.text or prompter.decode(*samples[0].tokens, special=False)
    agreements = tuple(probe.agreement for probe in scored)
    return SmokeReport(reply, (*judge(scored, scorer, long_prompt), *findings), agreements, speed=speed)
