"""`/v1/chat/completions`."""

import collections
import uuid
from typing import Annotated, Any, Literal

from pydantic import Field

from ...checkpoint.files import Json
from ..conversation import Conversation, Message, PastCall, ToolChoice
from ..errors import BadRequest
from ..fields import Body, ConversationFields, Count, Echoed, NoEffect, TokenId, TopLogprobs, refused
from ..prompts import Replies
from ..reply import Delta
from ..reply_parser import Kind, Piece
from ..service import Service
from .choices import Choices, ChoicesFields
from .exchange import described_tokens
from .openai_parts import Content, FunctionTool, read_content


class CalledFunction(Echoed):
    name: str
    arguments: str | Json = ""


class ToolCall(Echoed):
    id: str = ""
    function: CalledFunction


class ChatMessage(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    function_call: Annotated[Any, refused("use tool_calls")] = None
    audio: Annotated[Any, refused("this model takes no audio")] = None

    def message(self) -> Message:
        if self.content is None and self.role != "assistant":
            raise BadRequest("messages", f"a message of the role {self.role!r} has no content")
        calls = [
            PastCall.parse(call.id, call.function.name, call.function.arguments, "messages")
            for call in self.tool_calls
        ]
        parts, reasoning = read_content(self.content, "messages"), self.reasoning_content or self.reasoning
        return Message(self.role, parts, reasoning or "", calls, self.tool_call_id, self.name)


class NamedFunction(Body):
    name: str


class NamedToolChoice(Body):
    type: Literal["function"] = "function"
    function: NamedFunction


class ChatRequest(ConversationFields, ChoicesFields):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prompt_token_ids: list[TokenId] | None = None
    documents: list[Json] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    modalities: list[Literal["text"]] = []
    verbosity: NoEffect = None
    prediction: NoEffect = None

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            [message.message() for message in self.messages],
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice=ToolChoice(choice) if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            output_format=self.response_format.output_format(),
            effort=self.reasoning_effort,
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class Chat(Choices):
    form = ChatRequest
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service, request, "chatcmpl")
        if request.top_logprobs and not request.logprobs:
            raise BadRequest("top_logprobs", "it needs logprobs: true")
        conversation, self._wants_logprobs = request.conversation(), request.logprobs
        limit = request.max_completion_tokens or request.max_tokens
        replies = Replies(limit, request.n, request.top_logprobs if request.logprobs else None)
        self.job = service.prompts.conversation_job(request, conversation, replies, request.prompt_token_ids)
        last = conversation.messages[-1]
        echoes = request.echo and last.role == "assistant"
        self._echo = "".join(part for part in last.parts if isinstance(part, str)) if echoes else ""
        self._call_counts: collections.Counter[int] = collections.Counter()

    def _add_to_calls(self, calls: list[Json], piece: Piece, reply: int) -> None:
        """A call's first chunk has its id and name, and later ones have only more of its arguments."""
        if piece.kind is Kind.CALL:
            call = {"index": self._call_counts[reply], "id": f"call_{uuid.uuid4().hex}", "type": "function"}
            calls.append(call | {"function": {"name": piece.text, "arguments": ""}})
            self._call_counts[reply] += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append({"index": self._call_counts[reply] - 1, "function": {"arguments": piece.text}})

    def _fields(self, delta: Delta, *, is_first: bool, is_chunk: bool) -> Json:
        message: Json = {"role": "assistant", "content": self._echo} if is_first else {"content": ""}
        for piece in delta.pieces:
            if piece.kind is Kind.CONTENT:
                message["content"] += piece.text
            elif piece.kind is Kind.REASONING:
                message["reasoning_content"] = message.get("reasoning_content", "") + piece.text
            else:
                self._add_to_calls(message.setdefault("tool_calls", []), piece, delta.reply)
        logprobs = {"content": described_tokens(self._service, delta)} if self._wants_logprobs else None
        if is_chunk:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {"reasoning_content": None} | message, "logprobs": logprobs}
