"""The speed that `smoke --url` reports. Every time here comes from a script or a fake clock."""

import pytest

import trtllm_qwen35
from tests.smoke.fake_server import Fake, listening
from tests.smoke.streaming import WORD, Streaming, event, ticking
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.commands.smoke.client import Client
from trtllm_qwen35.commands.smoke.prompts import Prompter
from trtllm_qwen35.commands.smoke.replies import Chunk
from trtllm_qwen35.commands.smoke.speed import measure_speed, speed_of


@pytest.fixture(scope="module")
def prompter():
    return Prompter(trtllm_qwen35.open_checkpoint(EXAMPLE_MODEL))


@pytest.mark.parametrize("usage", ["running", "final", None])
@pytest.mark.parametrize("per_chunk", [1, 4])
def test_queueing_and_the_first_chunk_are_not_decoding(prompter, per_chunk, usage):
    """The server queues for 30 seconds, writes 10 tokens a second, and is slow to close the stream."""
    chunks = [
        Chunk(30 + (count - per_chunk) / 10, WORD * per_chunk, count if usage == "running" else None)
        for count in range(per_chunk, 41, per_chunk)
    ]
    speed = speed_of([Chunk(0.1, None, None), *chunks, Chunk(99, None, usage and 40)], prompter, 5, 40)
    assert speed.tokens_per_second == pytest.approx(10)
    assert (speed.seconds_to_first_token, speed.output_tokens) == (30, 40)
    assert "one streamed reply of 40 tokens to a prompt of 5" in str(speed)
    assert ("encoded again" in speed.basis) == (usage is None)


def test_an_empty_opening_event_is_not_the_first_token(prompter):
    chunks = [Chunk(0.1, "", None), *(Chunk(30 + place, WORD, None) for place in range(20))]
    speed = speed_of(chunks, prompter, 5, 20)
    assert speed.seconds_to_first_token == 30 and speed.tokens_per_second <= 1


def test_the_servers_count_includes_tokens_without_text(prompter):
    chunks = [Chunk(count, "", count) for count in range(4, 41, 4)]
    assert speed_of(chunks, prompter, 5, 40).tokens_per_second == 1


@pytest.mark.parametrize(
    ("times", "reason"),
    [
        ([3] * 40, "almost at once"),
        ([3 + place / 10_000 for place in range(40)], "almost at once"),
        ([3] * 39 + [4], "almost at once"),
        ([1, 2, 3], "too short"),
        ([], "no tokens"),
    ],
)
def test_a_buffered_or_short_reply_gives_no_figure(prompter, times, reason):
    speed = speed_of([Chunk(seconds, WORD, None) for seconds in times], prompter, 5, 40)
    assert (speed.tokens_per_second, speed.seconds_to_first_token) == (None, None) and reason in str(speed)


def test_an_event_has_the_time_of_the_read_that_ends_its_line():
    with listening(lambda *_: (200, event(WORD) * 3)) as url, ticking(read_size=1):
        first, second, third = Client(url, "named", 60).stream("", 3)
    assert second.seconds - first.seconds == third.seconds - second.seconds == len(event(WORD))


@pytest.mark.parametrize(
    ("refuses", "sent"),
    [
        ((), {"ignore_eos", "stream_options"}),
        (("continuous_usage_stats",), {"ignore_eos", "stream_options"}),
        (("ignore_eos",), {"stream_options"}),
        (("ignore_eos", "stream_options"), set()),
    ],
)
def test_fields_that_a_server_refuses_are_left_out(prompter, refuses, sent):
    server = Streaming(EXAMPLE_MODEL)
    server.refuses = refuses
    with listening(server) as url, ticking():
        speed = measure_speed(Client(url, None, 60), prompter, 24)
    assert speed.output_tokens == 24 and {*server.requests[-1][1]} & {"ignore_eos", "stream_options"} == sent


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((500, "no streams"), "HTTP 500"),
        ((503, "busy"), "HTTP 503"),
        ((200, {"choices": [{"text": WORD * 24, "finish_reason": "length"}]}), "streamed no tokens"),
        ((200, "data: {\n\n"), "not in OpenAI's format"),
        ((200, event(WORD) * 20 + 'data: {"error": "out of blocks"}\n\n'), "out of blocks"),
        (None, "connection failed"),
    ],
)
def test_a_server_that_cannot_be_timed_passes(reply, reason):
    right = Fake(EXAMPLE_MODEL)
    with listening(lambda h, body: reply if body and body.get("stream") else right(h, body)) as url:
        report = trtllm_qwen35.smoke(EXAMPLE_MODEL, url=url, max_tokens=24, long_prompt=0, parsers=False)
    assert report.ok and report.speed.tokens_per_second is None and reason in str(report)
