"""`/v1/systemone`: Transformers' decision pipeline gives a probability to each option of a question."""

import copy
import functools
import json
from typing import Any

import transformers

from ....checkpoint.files import Json
from ....findings import Qwen35Error
from ..generation import require_finite
from .engine import Engine
from .requests import BadRequest, DecisionRequest, client_message


class Decider:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @functools.cached_property
    def _pipeline(self) -> Any:
        if not hasattr(transformers, "DecisionPipeline"):
            reason = f"Transformers {transformers.__version__} has no decision pipeline"
            raise BadRequest("questions", f"{reason}; install 5.27.1, in an environment without TensorRT-LLM")
        model = self._engine.model
        # The pipeline adds tokens that the model has no embedding for, so it gets a tokenizer of its own.
        tokenizer = copy.deepcopy(self._engine.tokenizer)
        return transformers.DecisionPipeline(model=model, tokenizer=tokenizer, device=model.device)

    def answer(self, request: DecisionRequest) -> Json:
        """The caller holds the engine's turn."""
        asked = request.model_dump(include={"state", "questions"})
        self._engine.refuse_huge(json.dumps(request.state, ensure_ascii=False), "state")
        try:
            inputs = self._pipeline.preprocess(asked)
            lengths = [prompt["input_ids"].shape[-1] for prompt, _ in inputs["prompts"]]
            self._engine.room_after(max(lengths), "state")
            outputs = self._pipeline.forward(inputs)
        except Qwen35Error as refused:
            raise BadRequest("questions", client_message(refused)) from refused
        except ValueError as invalid:
            raise BadRequest("questions", str(invalid)) from invalid
        for of_prompt in outputs["scores"]:
            for logits in of_prompt:
                require_finite(logits)
        answers = self._pipeline.postprocess(outputs)
        usage = {"input_tokens": sum(lengths), "output_tokens": 0}
        return {"model": self._engine.name, "answers": answers, "usage": usage}
