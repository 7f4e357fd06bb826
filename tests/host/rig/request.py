"""What the host's engines and cache managers read of the native `LlmRequest`."""

import dataclasses
import types


@dataclasses.dataclass
class Request:
    py_request_id: int
    py_seq_slot: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    context_current_position: int = 0
    context_chunk_size: int = 0
    py_prompt_len: int = 0

    sampling_config = types.SimpleNamespace(beam_width=1)
    py_draft_tokens = draft_tokens = py_num_accepted_draft_tokens_indices = ()
    py_num_accepted_draft_tokens = 0
    is_dummy = is_attention_dp_dummy = is_cuda_graph_dummy = py_is_first_draft = False
    py_batch_idx = py_multimodal_data = multimodal_hashes = py_lora_task_layer_module_configs = None
    cache_salt_id = lora_task_id = None
    is_dummy_request, prepopulated_prompt_len = False, 0

    def _set_prepopulated_prompt_len(self, length, tokens_per_block):
        assert not length, "a test that schedules its own steps reuses nothing"

    @property
    def request_id(self):
        return self.py_request_id

    @property
    def seq_slot(self):
        return self.py_seq_slot

    @property
    def prompt_len(self):
        return self.py_prompt_len

    @property
    def is_first_context_chunk(self):
        return self.context_current_position == 0

    @property
    def max_beam_num_tokens(self):
        return len(self.tokens)

    def get_num_tokens(self, beam):
        return len(self.tokens)

    def get_tokens(self, beam):
        return self.tokens

    def get_token(self, beam, index):
        return self.tokens[index]

    def get_last_tokens(self, beam):
        return self.tokens[-1]
