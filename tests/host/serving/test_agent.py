"""An agent's requests on plain `trtllm-serve` with an NVFP4 export, chunked prefill and CUDA graphs."""

import json

import pytest

from tests.api.agent import *  # noqa: F403
from tests.api.agent import chat
from tests.fixtures.scripted import scripted
from tests.host.conftest import Server

pytestmark = pytest.mark.every_tree
OPTIONS = {
    "max_batch_size": 2,
    "max_num_tokens": 128,
    "max_seq_len": 1024,
    "enable_chunked_prefill": True,
    "cuda_graph_config": {"batch_sizes": [1, 2]},
}
MTP = {"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 3}}


@pytest.fixture(scope="module", params=["MTP", pytest.param("plain", marks=pytest.mark.slow)])
def speculates(request):
    return request.param == "MTP"


@pytest.fixture(scope="module")
def url(tree, speculates, tmp_path_factory):
    file = tmp_path_factory.mktemp("options") / "opts.yaml"
    file.write_text(json.dumps(OPTIONS | (MTP if speculates else {})))
    with Server(
        tree, scripted(tmp_path_factory.mktemp("scripted")), "--extra_llm_api_options", file
    ) as server:
        yield server.url
        print(server.log)


def test_drafts_are_accepted(url, speculates):
    assert (chat(url, "Read a.py")["avg_decoded_tokens_per_iter"] > 2) == speculates
