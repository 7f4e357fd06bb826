"""The fused kernels on the GPU, against their plain forms."""

import pytest

from tests.fused.test_kernels import assert_agreement, in_a_child

from .conftest import ON_GPU

pytestmark = ON_GPU


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_kernel_gives_what_its_plain_form_does(dtype):
    assert_agreement(in_a_child("compare", dtype), dtype)
