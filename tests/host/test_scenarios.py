"""A NaN fails every comparison, wherever it stands among the errors."""

import importlib
import math

import pytest
import torch

from tests.host.scenarios import batch_errors, largest, smallest, within

LOGITS = torch.arange(1.0, 71).view(1, 70, 1)


class EchoEngine:
    """Gives each token as its logit, but NaN to one request."""

    def __init__(self, spoiled):
        self.spoiled = spoiled

    def step(self, batch, as_context=()):
        logits = {request: torch.tensor(tokens)[:, None] for request, tokens in batch.items()}
        if self.spoiled in logits:
            logits[self.spoiled].fill_(math.nan)
        return logits

    def free(self, request):
        pass


@pytest.mark.parametrize("spoiled", [None, 0, 1, 2, 3, 4, 5])
def test_a_nan_in_any_request_fails(spoiled):
    errors = batch_errors(EchoEngine(spoiled), LOGITS, LOGITS)
    assert within(errors) == (spoiled is None), errors


@pytest.mark.parametrize("errors", [(math.nan, 1, 2), (1, math.nan, 2), (1, 2, math.nan)])
def test_extremes_keep_a_nan(errors):
    assert math.isnan(largest(errors)) and math.isnan(smallest(errors))


def test_extremes():
    assert (smallest([0.2, 0.1, 0.3]), largest([0.2, 0.3, 0.1])) == (0.1, 0.3)


def _numpy_version():
    return importlib.import_module("numpy").__version__


def test_the_host_has_the_numpy_that_it_pins(host):
    assert host.call(_numpy_version).startswith("1.")
