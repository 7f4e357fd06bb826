"""The base of the host's `LlmRequest`: a request's tokens, its phase, and what was sent of its reply."""

import copy
import enum
import pickle

from .messages import FinishReason, Result


class State(enum.Enum):
    DISAGG_TRANS_ERROR = -1
    UNKNOWN = 0
    ENCODER_INIT = 1
    DISAGG_GENERATION_INIT = 8
    DISAGG_GENERATION_TRANS_IN_PROGRESS = 9
    CONTEXT_INIT = 10
    DISAGG_GENERATION_TRANS_COMPLETE = 12
    GENERATION_IN_PROGRESS = 13
    GENERATION_TO_COMPLETE = 14
    GENERATION_COMPLETE = 20
    DISAGG_CONTEXT_TRANS_IN_PROGRESS = 21
    DISAGG_CONTEXT_COMPLETE = 22


class RuntimeSamplingConfig:
    """It holds a batch's settings, so most are lists, here of one."""

    _RENAMED = (("seed", "random_seed"), ("min_tokens", "min_length"))

    def __init__(self, config):
        settings = dict(vars(config))
        self.beam_width = settings.pop("beam_width")
        self.num_return_sequences = settings.pop("num_return_sequences")
        for name, value in settings.items():
            setattr(self, dict(self._RENAMED).get(name, name), None if value is None else [value])


class LlmRequest:
    is_dummy_request = is_child = return_perf_metrics = exclude_input_from_output = False
    end_id = pad_id = seq_slot = embedding_bias = guided_decoding_params = lora_task_id = position_ids = None
    multimodal_hashes = multimodal_positions = multimodal_lengths = llm_request_type = cache_salt_id = None
    parent_request_id = decoding_iter = context_current_position = prepopulated_prompt_len = 0
    # There is no disaggregated serving, and no encoder.
    is_context_only_request = is_encoder_init_state = False
    is_disagg_generation_init_state = is_disagg_generation_transmission_complete = False
    is_disagg_generation_transmission_in_progress = False
    is_disagg_context_transmission_state = is_disagg_context_complete_state = False

    def __init__(self, original=None, **arguments):
        if original is None:
            self._start(**arguments)
        else:
            vars(self).update(vars(original))

    def _start(self, *, input_tokens, is_streaming, draft_tokens=None, **arguments):
        vars(self).update(arguments)
        if self.sampling_config.beam_width > 1:
            raise NotImplementedError("the rig has no beam search")
        self.state, self.streaming = State.CONTEXT_INIT, is_streaming
        self._tokens, self._draft_tokens = list(input_tokens), draft_tokens
        self.prompt_len = self.orig_prompt_len = self._chunk_size = self._sent = len(input_tokens)
        self._reason = FinishReason.NOT_FINISHED
        self._sequence_index, self._sequences_final = 0, [False]

    def create_child_request(self, child_id):
        """Another reply to the same prompt."""
        child = LlmRequest(self)
        child.request_id, child.parent_request_id, child.is_child = child_id, self.request_id, True
        child._tokens, child._sequence_index = list(self._tokens), len(self._sequences_final)
        self._sequences_final.append(False)
        (seed,) = self.sampling_config.random_seed or [0]
        child.sampling_config = copy.copy(self.sampling_config)
        child.sampling_config.random_seed = [seed + child._sequence_index]
        return child

    # Tokens

    def get_tokens(self, beam=None):
        return [list(self._tokens)] if beam is None else list(self._tokens)

    def get_token(self, beam, pos):
        return self._tokens[pos]

    def get_last_tokens(self, beam):
        return self._tokens[-1]

    def get_num_tokens(self, beam):
        return len(self._tokens)

    def get_beam_width_by_iter(self, for_next_iteration=False):
        return 1

    @property
    def max_beam_num_tokens(self):
        return len(self._tokens)

    @property
    def max_num_generated_tokens(self):
        return len(self._tokens) - self.prompt_len

    def add_new_token(self, token, beam):
        self._tokens.append(int(token))
        return len(self._tokens)

    def will_complete_next_iteration(self):
        return self.max_num_generated_tokens + 1 >= self.max_new_tokens

    def check_token_id_range(self, vocab_size):
        return all(0 <= token < vocab_size for token in self._tokens)

    @property
    def draft_tokens(self):
        return self._draft_tokens or None

    @draft_tokens.setter
    def draft_tokens(self, tokens):
        self._draft_tokens = list(tokens)

    @property
    def num_draft_tokens(self):
        return len(self._draft_tokens or ())

    def has_draft_tokens(self):
        return bool(self._draft_tokens)

    # Chunks of the prompt

    def _require_context(self):
        if not self.is_context_init_state:
            raise RuntimeError("chunking is only possible during the context phase")

    @property
    def context_remaining_length(self):
        return self.prompt_len - self.context_current_position

    @property
    def context_chunk_size(self):
        self._require_context()
        return self._chunk_size

    @context_chunk_size.setter
    def context_chunk_size(self, size):
        self._require_context()
        self._chunk_size = min(size, self.context_remaining_length)

    @property
    def is_first_context_chunk(self):
        return self.context_current_position == self.prepopulated_prompt_len

    @property
    def is_last_context_chunk(self):
        return self.context_chunk_size == self.context_remaining_length

    def move_to_next_context_chunk(self):
        self.context_current_position += self.context_chunk_size
        self.context_chunk_size = 0

    def _set_prepopulated_prompt_len(self, length, tokens_per_block):
        """Only the cache calls this. A length of 0 leaves the position and the chunk as they are."""
        if length >= self.prompt_len:
            raise RuntimeError("the whole prompt is prepopulated")
        self.prepopulated_prompt_len = length
        if length:
            end = length + self.context_chunk_size
            self.context_current_position = length
            self.context_chunk_size = (
                end - end % tokens_per_block if end < self.prompt_len else end
            ) - length

    def pause(self, max_input_len):
        """The reply so far joins the prompt."""
        length = min(max_input_len, len(self._tokens))
        self.max_new_tokens -= length - self.prompt_len
        self._tokens, self.prompt_len, self._chunk_size = self._tokens[:length], length, length
        self.state, self.seq_slot = State.CONTEXT_INIT, None
        self.context_current_position = self.prepopulated_prompt_len = 0

    # Phases

    @property
    def state_value(self):
        return self.state.value

    @property
    def is_context_init_state(self):
        return self.state is State.CONTEXT_INIT

    @property
    def is_generation_in_progress_state(self):
        return self.state in (State.GENERATION_IN_PROGRESS, State.GENERATION_TO_COMPLETE)

    @property
    def is_generation_to_complete_state(self):
        return self.state is State.GENERATION_TO_COMPLETE

    @property
    def is_finished(self):
        return self.state is State.GENERATION_COMPLETE

    is_context_finished = is_generation_in_progress_state
    is_generation_complete_state = is_finished

    def set_finished_reason(self, finish_reason, beam):
        self._reason = finish_reason

    def finish_by_reason(self, finish_reason):
        if self._reason is FinishReason.NOT_FINISHED:
            self._reason = finish_reason
        self.state = State.GENERATION_COMPLETE

    # The reply

    def set_first_scheduled_time(self):
        """The rig keeps no timings."""

    def update_perf_metrics(self, iter_counter):
        """The rig keeps no timings."""

    def create_serialized_result(self, use_fast_logits=False, mpi_world_rank=0):
        """Empty if there is nothing to send."""
        has_news = self.streaming and self.is_generation_in_progress_state and len(self._tokens) > self._sent
        if not (self.is_finished or has_news):
            return b"", False
        self._sequences_final[self._sequence_index] = self.is_finished
        start = self._sent if self.streaming or self.exclude_input_from_output else 0
        self._sent = len(self._tokens)
        result = Result(
            output_token_ids=[self._tokens[start:]],
            finish_reasons=[self._reason],
            sequence_index=self._sequence_index,
            is_sequence_final=self.is_finished,
            is_final=all(self._sequences_final),
            decoding_iter=self.decoding_iter,
        )
        return pickle.dumps(result), result.is_final
