import pytest
import torch

from tests.host.scenarios import largest
from tests.host.serving.conftest import folder, oracle

__all__ = ["folder", "oracle"]


@pytest.fixture(scope="session")
def error_of(oracle):
    """The largest difference between the replies' log-probabilities and those of Transformers' model."""

    def errors(reply):
        logits = oracle(torch.tensor([reply.prompt + reply.tokens[:-1]]), use_cache=False).logits[0]
        wanted = logits[len(reply.prompt) - 1 :].log_softmax(-1)
        for place, row in zip(reply.logprobs, wanted, strict=True):
            yield from (abs(logprob - row[token].item()) for token, logprob in place.items())

    return lambda replies: largest(error for reply in replies for error in errors(reply))
