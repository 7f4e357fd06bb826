"""Proves an installation by serving the bundled example model, whose right answers are known."""

import functools
import json
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ... import load_model
from ...checkpoint import cached_checkpoint
from ...checkpoint.files import EXAMPLE_MODEL, Json, first_line
from ...engines.embedded.runtime.placement import best_device
from ...engines.embedded.runtime.server import require_packages
from ...engines.llama_cpp import llama_server
from ...engines.trtllm.installation import needs_our_model
from ...engines.trtllm.launch import host_command
from ...findings import Finding, Qwen35Error, Severity, error, logger, note, printable, warning
from ...hosts import installed
from ...hosts.capabilities import probe_host
from ...hosts.options.values import SPECULATION, Backend
from ...hosts.source import has_autodeploy, host_folder
from ..check.check import check
from ..check.environment import check_environment
from ..convert import convert_checkpoint
from ..convert.request import ConvertRequest
from ..smoke.client import Client
from ..smoke.prompts import Prompter
from ..smoke.reply import greedy_reply
from ..smoke.report import TOO_FEW_TOKENS
from ..smoke.smoke import smoke
from ..smoke.verdicts import WARM
from .server_process import running

MAX_TOKENS = 32
_CHUNK, _CONTEXT = 256, 512
_DRAFT_TOKENS = 3
_REPORT = "file an issue with this report"
_EXPLAINED_BY_THE_LOG = {"server-error", "server-timeout", "server-unreachable"}
_INDENT = " " * 21


@dataclass(frozen=True)
class SelftestReport:
    facts: tuple[tuple[str, str], ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.severity is not Severity.ERROR for finding in self.findings)

    def _lines(self) -> Iterator[str]:
        for name, value in self.facts:
            yield name.ljust(len(_INDENT)) + value.replace("\n", "\n" + _INDENT)
        endings: list[list[str]] = []
        for finding in self.findings:
            headline, *log = finding.message.split("\n")
            if log[-1:] in endings:  # A broken installation fails every run in the same way.
                log = log[-1:]
            endings.append(log[-1:])
            first, *rest = str(replace(finding, message=headline)).split("\n")
            yield from (first, *(f"  | {line}" for line in log), *rest)
        yield f"selftest {'passed' if self.ok else 'FAILED'}"

    def __str__(self) -> str:
        return printable("\n".join(self._lines()))


Outcome = tuple[list[str], list[Finding]]
"""Lines for the report, and findings."""


def _check_answers(ask: Callable[[str], str]) -> Outcome:
    cases = json.loads((EXAMPLE_MODEL / "answers.json").read_bytes())
    wrong = [
        error("answer-wrong", f"{case['prompt']!r} got {reply!r}, not {case['answer']!r}", _REPORT)
        for case in cases
        if (reply := ask(case["prompt"])).strip() != case["answer"]
    ]
    return [f"{len(cases) - len(wrong)} of {len(cases)} answers right"], wrong


def _check_server(
    command: list[str], timeout: float, must_reuse: bool = False, is_fused: bool = True
) -> Outcome:
    with running(command, timeout, {} if is_fused else {"TRTLLM_QWEN35_FUSED": "0"}) as server:
        try:
            chat = functools.partial(Client(server.url, None, timeout).chat, stream=False)
            lines, findings = _check_answers(
                lambda prompt: chat([{"role": "user", "content": prompt}], MAX_TOKENS).text
            )
        except Qwen35Error as failed:
            lines, findings = ["started, and then failed"], list(failed.findings)
        else:
            report = smoke(
                EXAMPLE_MODEL,
                url=server.url,
                max_tokens=MAX_TOKENS,
                long_prompt=_CHUNK,
                timeout=timeout,
                wait=0,
            )
            lines += [f"smoke {report.verdict}", *map(str, report.agreements)]
            if report.speed and report.speed.tokens_per_second:
                lines.append(f"decoding takes {1000 / report.speed.tokens_per_second:.2f} ms a token")
            warm = [found for found in report.agreements if found.probe == WARM]
            if must_reuse and not any(found.cached_tokens for found in warm):
                findings.append(error("block-reuse", "a prompt that was sent twice was not reused", _REPORT))
            # The example's known answers have been compared, so too few tokens in the smoke test is only a
            # note.
            findings += (
                replace(f, severity=Severity.NOTE) if f.code == TOO_FEW_TOKENS else f for f in report.findings
            )
        for rejection in dict.fromkeys(re.findall(r"\[kernel-rejected\]: (.*)", server.log())):
            findings.append(warning("kernel-rejected", rejection, _REPORT))
        if any(finding.code in _EXPLAINED_BY_THE_LOG for finding in findings):
            findings.append(note("server-log", f"the server's log ends:\n{server.end_of_log()}"))
    return lines, findings


def _small_options(splits_prompts: bool) -> Json:
    """Returns options that bound the KV cache, which for so small a model would take most of the GPU."""
    cache = {"max_tokens": 4096, "free_gpu_memory_fraction": 0.02}
    if not needs_our_model(probe_host()):
        cache["enable_block_reuse"] = False
    steps = {"max_num_tokens": _CHUNK, "enable_chunked_prefill": True} if splits_prompts else {}
    sizes = {"max_batch_size": 4, "max_seq_len": _CONTEXT, "max_num_tokens": _CONTEXT}
    return {**sizes, "kv_cache_config": cache, **steps}


def _check_host(backend: Backend, settings: Json, timeout: float, is_fused: bool = True) -> Outcome:
    program, model = host_command(), EXAMPLE_MODEL
    with tempfile.TemporaryDirectory(prefix="trtllm-qwen35-") as folder:
        options = Path(folder, "opts.yaml")
        options.write_text(json.dumps(settings))
        report = check(EXAMPLE_MODEL, backend=backend.value, config=options)
        findings, must_reuse = list(report.findings), "reuse" in dict(report.summary)
        if converted := any(finding.code == "needs-convert" for finding in findings):
            model = Path(folder, "example")
            request = ConvertRequest(release=probe_host().release, gpu=installed.installed_gpu())
            convert_checkpoint(EXAMPLE_MODEL, model, request)
        flags = ["--backend", backend.value, "--extra_llm_api_options", str(options)]
        lines, findings = _check_server([program, str(model), *flags], timeout, must_reuse, is_fused)
    return [*lines, *["served a copy converted for this release"] * converted], findings


def _check_embedded(timeout: float) -> Outcome:
    try:
        require_packages()
    except Qwen35Error as refused:
        cause = refused.findings[0]
        skipped = note("not-checked", f"no server was tested: {cause.message}", cause.fix)
    else:
        return _check_server([sys.executable, "-m", "trtllm_qwen35", "serve", str(EXAMPLE_MODEL)], timeout)
    model = load_model(EXAMPLE_MODEL, device=best_device())
    prompter = Prompter(cached_checkpoint(EXAMPLE_MODEL))
    lines, findings = _check_answers(lambda prompt: greedy_reply(model, prompter, prompt, MAX_TOKENS)[0])
    return [*lines, "in this process, with no server and no smoke test"], [*findings, skipped]


def _check_llama_cpp(timeout: float) -> Outcome:
    if unusable := llama_server.why_unusable():
        return ["not tested"], [note("not-checked", unusable.message, unusable.fix)]
    serve = [sys.executable, "-m", "trtllm_qwen35", "serve", str(EXAMPLE_MODEL)]
    return _check_server([*serve, "--backend", Backend.LLAMA_CPP.value], timeout)


def _outcome_of(run: Callable[[float], Outcome], timeout: float) -> Outcome:
    try:
        return run(timeout)
    except Qwen35Error as refused:
        return ["could not run"], list(refused.findings)
    except Exception as cause:  # the report is most needed when something unforeseen fails
        logger.exception("the test failed")
        message = f"{type(cause).__name__}: {first_line(cause)}"
        return ["could not run"], [error("engine-failed", message, _REPORT)]


def _runs() -> Iterator[tuple[str, Callable[[float], Outcome]]]:
    if llama_server.find_program():
        yield "llama.cpp", _check_llama_cpp
    if host_folder() is None:
        yield "embedded engine", _check_embedded
        return
    on_pytorch, options = functools.partial(_check_host, Backend.PYTORCH), _small_options(True)
    yield "pytorch backend", functools.partial(on_pytorch, options)
    host = probe_host()
    if needs_our_model(host):
        yield "pytorch, unfused", functools.partial(on_pytorch, options, is_fused=False)
    if host.mtp or needs_our_model(host):
        speculation = {SPECULATION: {"decoding_type": "MTP", host.mtp_length_key: _DRAFT_TOKENS}}
        yield "pytorch with MTP", functools.partial(on_pytorch, options | speculation)
    if has_autodeploy():  # Not every release of it can split a prompt.
        yield "_autodeploy backend", functools.partial(_check_host, Backend.AUTODEPLOY, _small_options(False))


def selftest(timeout: float) -> SelftestReport:
    """`timeout` is the seconds that a server may take to start, or to answer one request."""
    logger.info("checking the installation")
    environment = check_environment(strict=False)
    facts = [(name, value) for name, value in environment.summary if name != "wrapped"]
    facts.insert(1, ("torch", f"{torch.__version__}, on {platform.system()} {platform.machine()}"))
    findings = list(environment.findings)
    for name, run in _runs():
        logger.info("testing: %s", name)
        lines, found = _outcome_of(run, timeout)
        facts.append((name, "\n".join(lines)))
        findings += (replace(finding, message=f"{name}: {finding.message}") for finding in found)
    return SelftestReport(tuple(facts), tuple(findings))
