"""What the worker hands to the executor, and what it gets back."""

import dataclasses
import enum
import pickle


class FinishReason(enum.Enum):
    NOT_FINISHED = 0
    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    TIMED_OUT = 4
    CANCELLED = 5


class DecodingMode:
    """Its answer chooses the sampler: the compiled one does beam search, which the rig lacks."""

    @classmethod
    def TopKTopP(cls):
        return cls()

    def isBeamSearch(self):
        return False


@dataclasses.dataclass
class SamplingConfig:
    """The host fills each attribute of this class from the one of that name in `SamplingParams`."""

    beam_width: int = 1
    num_return_sequences: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    beam_width_array: list[int] | None = None


@dataclasses.dataclass
class OutputConfig:
    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = False
    return_perf_metrics: bool = False
    additional_model_outputs: list | None = None


class Request:
    BATCHED_POST_PROCESSOR_NAME = "batched"

    streaming = False
    end_id = pad_id = client_id = bad_words = stop_words = embedding_bias = position_ids = None
    multimodal_input = multimodal_embedding = mrope_config = prompt_tuning_config = lora_config = None
    guided_decoding_params = context_phase_params = kv_cache_retention_config = None
    cache_salt_id = disagg_request_id = None

    def __init__(self, input_token_ids, max_tokens, *, type=None, **options):
        from tensorrt_llm.bindings.executor import RequestType

        if not input_token_ids or max_tokens <= 0:
            raise RuntimeError("a request needs a prompt, and room for a token")
        self.input_token_ids, self.max_tokens = list(input_token_ids), max_tokens
        self.request_type = type or RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION
        self.sampling_config, self.output_config = SamplingConfig(), OutputConfig()
        vars(self).update(options)


@dataclasses.dataclass
class Result:
    output_token_ids: list[list[int]]
    finish_reasons: list[FinishReason]
    sequence_index: int
    is_sequence_final: bool
    is_final: bool
    decoding_iter: int

    avg_decoded_tokens_per_iter = 0.0
    context_phase_params = request_perf_metrics = None


def deserialize_result(data):
    return pickle.loads(data)
