import asyncio
import logging

from trtllm_qwen35.api import metrics


def test_a_busy_period_is_logged_and_an_idle_one_is_not(monkeypatch, caplog):
    monkeypatch.setattr(metrics, "LOG_SECONDS", 0.01)

    async def serve_one_reply():
        figures = metrics.Metrics()
        for _ in range(2):
            figures.arrived()
        figures.started(prompt_tokens=100, cached_tokens=64, seconds=0.25)
        figures.produced(tokens=7, steps=3)
        while not caplog.messages:
            await asyncio.sleep(0)
        for had_started in (True, False):
            figures.ended(had_started)
        await asyncio.sleep(0.1)

    with caplog.at_level(logging.INFO, "trtllm_qwen35"):
        asyncio.run(serve_one_reply())
    (line,) = caplog.messages
    assert line.startswith("1 running, 1 waiting; ") and line.endswith(
        "0.25 s to the first token; 64% of prompt tokens reused; 3.00 tokens a step"
    )
