"""What users stored with a released main still works.

`stored/format-1` has what commit af302f7 wrote for a tiny ModelOpt export, and Transformers' logits for it.
"""

from pathlib import Path

import pytest

from tests.convert.helpers import largest_error
from trtllm_qwen35 import check, open_checkpoint

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*")), ids=lambda folder: folder.name)
def test_a_converted_checkpoint_opens_whole(folder):
    checkpoint = open_checkpoint(folder / "converted")
    assert checkpoint.findings == () and checkpoint.has_vision and checkpoint.has_mtp
    assert largest_error(folder / "converted", folder) < 1e-4


@pytest.mark.parametrize("recipe", sorted(STORED.glob("*/recipe-*.yaml")), ids=lambda file: file.stem)
def test_a_recipe_passes(recipe):
    _, release, backend = recipe.stem.split("-")
    backend = backend.replace("autodeploy", "_autodeploy")
    report = check(
        recipe.with_name("converted"), config=recipe, gpu="rtx5090", trtllm=release, backend=backend
    )
    assert report.ok, str(report)
