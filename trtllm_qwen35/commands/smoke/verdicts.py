"""What scored replies say about a server: each symptom with its likely cause and fix."""

from collections.abc import Iterator, Sequence

from ...findings import Finding, error, note, warning
from .agreement import FEWEST_TOKENS, LARGE_FAULT, Probe, Scorer
from .arithmetic import Arithmetic
from .causes import faults_of_long_prompts, known_faults, likely_cause
from .limits import GapLimits
from .prompts import Prompter, likely_chunks
from .report import TOO_FEW_TOKENS
from .samples import Sample
from .scoring import Scored

ALONE, LONG, WARM, CONCURRENT = "alone", "long prompt", "repeated prompt", "concurrent"
_ZERO_RUN, _LOOP_TOKENS, _LONGEST_PERIOD = 8, 24, 8

# A later probe adds one thing to those before it, so the first to fail names the cause.
_CAUSES = {
    ALONE: (
        "server-disagrees",
        "the server does not compute this checkpoint",
        "check that it was started on this checkpoint, and look in its log for skipped weights or scales; "
        "then try one GPU, and no quantization or sampling options of the server's own. If it is meant to "
        "run weight-only NVFP4 with 4-bit activations, pass --w4a4",
    ),
    LONG: (
        "long-prompt-differs",
        "the server is right on short prompts and wrong on long ones",
        "it probably loses the recurrent state between chunks: turn off chunked prefill and prefix "
        "caching (enable_chunked_prefill: false, enable_block_reuse: false)",
    ),
    WARM: (
        "stale-reuse",
        "the server is right on a prompt that is new to it, and wrong on the same prompt again",
        "it probably reuses a prefix without the right recurrent state: turn off prefix caching "
        "(kv_cache_config: {enable_block_reuse: false})",
    ),
    CONCURRENT: (
        "concurrency-differs",
        "the server is right on single requests and wrong on concurrent ones",
        "requests probably share or lose recurrent state: turn off CUDA graph padding "
        "(cuda_graph_config: {enable_padding: false}), chunked prefill and prefix caching",
    ),
}


def _loops(tokens: Sequence[int]) -> bool:
    tail = tokens[-_LOOP_TOKENS:]
    periods = range(1, _LONGEST_PERIOD + 1)
    return len(tail) == _LOOP_TOKENS and any(tail[period:] == tail[:-period] for period in periods)


def _loops_alone(scored: Scored, limits: GapLimits) -> bool:
    """Rounding may lead a reply into a loop, but it does not keep one there against the reference."""
    gaps = scored.gaps[len(scored.sample.tokens) - _LOOP_TOKENS :][:_LOOP_TOKENS]
    large_gaps = sum(gap > 4 * limits.mean_gap for gap in gaps)
    return _loops(scored.sample.tokens) and large_gaps >= _LOOP_TOKENS // 3


def _runs_on(scored: Scored, limits: GapLimits, prompter: Prompter) -> bool:
    """Whether a reply goes on past the end of its turn.

    Text hides stop tokens, so a text-only reply that is right until the reference stops has passed one.
    """
    sample = scored.sample
    if not sample.prompt.is_turn or sample.went_on:
        return sample.prompt.is_turn
    place = next((place for place, gap in enumerate(scored.gaps) if gap > limits.max_gap), None)
    return not sample.exact and bool(place) and scored.best(place or 0) in prompter.stops


def _quote(sample: Sample, prompter: Prompter) -> str:
    text = sample.answer.text or prompter.decode(*sample.answer.token_ids or ())
    return f"the reply to {sample.prompt.label!r} is {text[:120]!r}"


def _too_little_evidence(probe: Probe) -> Finding:
    found = probe.agreement
    message = (
        f"only {found.tokens} of {found.tokens + found.unscored} tokens could be scored ({found.probe}), "
        "which shows neither that the server is right nor that it is wrong"
    )
    fix = "raise --max_tokens, or pass a --prompt that this model answers in readable text"
    return (error if found.probe == ALONE else warning)(TOO_FEW_TOKENS, message, fix)


def _fault_behind_the_allowance(alone: Probe, scorer: Scorer) -> Iterator[Finding]:
    """A server that does not say what it rounds may round nothing, and owe its large errors to a fault."""
    if scorer.is_stated or (alone.agreement.logprob_error or 0) <= LARGE_FAULT:
        return
    faults = known_faults(scorer.checkpoint)
    for cause in likely_cause(scorer.checkpoint, scorer.prompter, alone.replies, faults):
        code, claim, fix = _CAUSES[ALONE]
        message = f"{claim}: its errors are no larger than rounding's, but a fault explains them"
        yield error(code, message, fix)
        yield cause


def _verdicts(probes: Sequence[Probe], scorer: Scorer, long_prompt: int) -> Iterator[Finding]:
    if failed := next((probe for probe in probes if probe.objection), None):
        name = failed.agreement.probe
        code, claim, fix = _CAUSES[name]
        yield error(code, f"{claim}: {failed.objection}", fix)
        if name in (ALONE, LONG):
            chunks = likely_chunks(long_prompt)
            faults = known_faults(scorer.checkpoint) if name == ALONE else faults_of_long_prompts(chunks)
            yield from likely_cause(scorer.checkpoint, scorer.prompter, failed.replies, faults)
    else:
        yield from _fault_behind_the_allowance(probes[0], scorer)
    for probe in probes:
        if not probe.objection and probe.agreement.tokens < FEWEST_TOKENS:
            yield _too_little_evidence(probe)
        elif not failed and probe.is_in_doubt:
            smallest = probe.agreement.smallest_fault
            shows = f"only a fault of {smallest:.2f} nats or more" if smallest else "only a gross fault"
            message = (
                f"this server may round its activations, so {shows} would show, which is too little evidence"
            )
            fix = (
                "raise --max_tokens"
                if probe.agreement.logprob_error
                else "test a server that gives log-probabilities, as one without speculation does"
            )
            yield error(TOO_FEW_TOKENS, message, fix)
        elif not failed and probe.was_widened:
            name = probe.agreement.probe
            message = f"the gaps are large ({name}), but so are the reference's own when it is rounded"
            yield note("rounding-sensitive", message)
    if added := scorer.allowed & ~scorer.declared:
        what = "4-bit activations" if Arithmetic.W4A4 in added else "an FP8 KV cache"
        message = f"the server's errors are those of {what}, which the checkpoint doesn't ask for"
        yield note("rounding-undeclared", message)


def _symptoms(probes: Sequence[Probe], prompter: Prompter) -> Iterator[Finding]:
    every = [scored for probe in probes for scored in probe.replies]
    wrong = [
        scored
        for probe in probes
        for scored in probe.replies
        if (probe.objection and max(scored.gaps, default=0) > probe.limits.mean_gap)
        or _loops_alone(scored, probe.limits)
    ]
    zeros = prompter.decode(*[0] * _ZERO_RUN)
    if zeroed := [s.sample for s in wrong if zeros and zeros in prompter.decode(*s.sample.tokens)]:
        message = f"the server repeats token 0, the sign of NaN logits: {_quote(zeroed[0], prompter)}"
        fix = "look in its log for skipped weights or scales; use BF16, not FP16; try one GPU"
        yield error("token-zero-run", message, fix)
    elif looping := [s.sample for s in wrong if _loops(s.sample.tokens)]:
        message = f"the server repeats itself where the reference would not: {_quote(looping[0], prompter)}"
        yield error("repetition", message, "look in its log for skipped weights or scales")
    elif looping := [s.sample for s in every if s.sample.prompt.is_turn and _loops(s.sample.tokens)]:
        message = f"the model repeats itself, and the reference agrees: {_quote(looping[0], prompter)}"
        fix = "greedy decoding can do this; if sampling does too, test the export with --against"
        yield warning("repetition", message, fix)

    endless = [s.sample for probe in probes for s in probe.replies if _runs_on(s, probe.limits, prompter)]
    if endless:
        message = f"the server goes on past the end of the turn: {_quote(endless[0], prompter)}"
        fix = f"set eos_token_id to {prompter.stops} in generation_config.json"
        yield error("turn-overrun", message, fix)

    for sample in (scored.sample for scored in every):
        if sample.answer.prompt_tokens not in (None, len(sample.prompt.ids)):
            message = (
                f"the server counts {sample.answer.prompt_tokens} tokens in a prompt of "
                f"{len(sample.prompt.ids)}, so it has another tokenizer or cuts prompts short"
            )
            yield warning("prompt-tokens-differ", message, "compare its tokenizer and its longest input")
            break


def judge(probes: Sequence[Probe], scorer: Scorer, long_prompt: int) -> list[Finding]:
    return [*_verdicts(probes, scorer, long_prompt), *_symptoms(probes, scorer.prompter)]
