import pytest

from tests.fixtures import made
from tests.fixtures.catalog import Spec

MODEL = "dense-vlm-bf16"


@pytest.fixture(scope="session")
def folder():
    return made(MODEL)


@pytest.fixture(scope="session")
def oracle(folder):
    """Transformers' own model, in float32."""
    pytest.importorskip("transformers.models.qwen3_5")
    from tests.fixtures.oracle import oracle

    return oracle(folder, Spec.parse(MODEL)).requires_grad_(False)
