"""Turns a validated request into generations: the prompt's tokens, the sampling settings and the grammar.

This work takes long enough to belong in a thread. What can't be honoured raises `BadRequest`.
"""

import dataclasses
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..checkpoint.chat_template import ToolCalls
from ..checkpoint.files import Json
from ..checkpoint.generation_config import GenerationConfig
from ..findings import Qwen35Error
from ..sampling.grammar_checker import GrammarChecker, GrammarError
from ..sampling.settings import SETTINGS_WITH_DEFAULTS, Grammar, Sampling
from ..sampling.vocabulary import Vocabulary
from .conversation import Conversation, Media, OutputFormat, ToolChoice
from .errors import BadRequest, PromptTooLong, client_message
from .fields import ConversationFields, GenerationFields
from .generator import Generation, Generator, Prompt
from .grammars import constrains_calls, reply_grammar
from .media import MediaPolicy, read_media
from .reply_parser import ReplyFormat
from .template import ChatTemplate, Rendered

_SLICE_CHARACTERS, _TOKENS_ADDED_BY_A_CUT = 1 << 16, 16
_LONGEST_TOKEN = 256
# Qwen's templates have no levels of effort. A lower one becomes a thinking budget: a share of the reply's
# limit, up to a number of tokens.
_EFFORT_BUDGETS = {"minimal": (1 / 32, 512), "low": (1 / 16, 2048)}
_EFFORTS = ("none", *_EFFORT_BUDGETS, "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Job:
    request: GenerationFields
    generations: Sequence[Generation]
    prompt_tokens: int
    reply_format: ReplyFormat = dataclasses.field(default_factory=ReplyFormat)


@dataclass(frozen=True)
class Replies:
    """What a request asks of its replies, in fields that each protocol names in its own way."""

    max_tokens: int | None = None
    count: int = 1
    logprobs: int | None = None


class PromptBuilder:
    def __init__(
        self, generator: Generator, vocabulary: Vocabulary, defaults: GenerationConfig, template: str | None
    ) -> None:
        self._generator, self._vocabulary, self._defaults = generator, vocabulary, defaults
        self._template = ChatTemplate(template, vocabulary.special_tokens) if template else None
        self._media_policy, self._grammars = MediaPolicy.from_environment(), GrammarChecker(vocabulary.source)

    def _require_room(self, tokens: int, field: str, exact: bool = True) -> None:
        longest, context_length = self._generator.longest_prompt, self._generator.context_length
        if tokens > longest:
            raise PromptTooLong(field, tokens if exact else f"at least {tokens}", longest, context_length)

    def _refuse_huge(self, text: str, field: str) -> None:
        """Counts a slice at a time, since encoding megabytes takes seconds."""
        tokens = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            if tokens + len(text) - end + _SLICE_CHARACTERS <= 8 * self._generator.longest_prompt:
                return
            piece = text[end - _SLICE_CHARACTERS : end]
            tokens += len(self._vocabulary.encode(piece)) - _TOKENS_ADDED_BY_A_CUT
            self._require_room(tokens, field, exact=False)

    def tokenized(self, given: str | list[int], request: GenerationFields, field: str) -> Prompt:
        kept = request.truncate_prompt_tokens
        if isinstance(given, str):
            if kept and kept <= self._generator.longest_prompt:
                given = given[-kept * _LONGEST_TOKEN :]
            else:
                self._refuse_huge(given, field)
            given = self._vocabulary.encode(given, request.add_special_tokens)
        return Prompt(given[-kept:] if kept else given)

    def _template_for(self, request: ConversationFields, field: str) -> ChatTemplate:
        if request.chat_template:
            return ChatTemplate(request.chat_template, self._vocabulary.special_tokens)
        if self._template is None:
            message = "this model has no chat template; use /v1/completions, or --chat_template"
            raise BadRequest(field, message)
        return self._template

    def _with_media(self, text: str, items: Sequence[Media], request: GenerationFields, field: str) -> Prompt:
        for item in items:
            if reason := self._generator.media_refusals.get(item.kind):
                raise BadRequest(field, f"this server takes no {item.kind}_url: {reason}")
        if request.truncate_prompt_tokens:
            raise BadRequest("truncate_prompt_tokens", "a prompt with images or video can't be truncated")
        self._refuse_huge(text, field)
        media = read_media(items, self._media_policy)
        return self._generator.prepare_media(text, media, self._vocabulary.encode)

    def rendered(self, request: ConversationFields, conversation: Conversation) -> tuple[Prompt, Rendered]:
        field, messages = conversation.field, conversation.messages
        items = [part for message in messages for part in message.parts if isinstance(part, Media)]
        try:
            rendered = self._template_for(request, field).render(conversation, request)
            if items:
                return self._with_media(rendered.text, items, request, field), rendered
        except Qwen35Error as refused:
            is_the_template = request.chat_template and refused.findings[0].code == "template-invalid"
            message = client_message(refused)
            raise BadRequest("chat_template" if is_the_template else field, message) from refused
        return self.tokenized(rendered.text, request, field), rendered

    def _max_tokens(self, request: GenerationFields, replies: Replies, prompt: Prompt) -> int:
        usual = self._defaults.max_new_tokens or self._generator.default_max_tokens
        room = self._generator.context_length - len(prompt.token_ids)
        limit = min(replies.max_tokens or max(usual, request.min_tokens), room)
        if request.min_tokens > limit:
            raise BadRequest("min_tokens", f"it is above the reply's limit of {limit}")
        return limit

    def _require_known_tokens(self, **fields: Any) -> None:
        for name, ids in fields.items():
            if max(ids, default=0) >= self._vocabulary.size:
                raise BadRequest(name, f"token {max(ids)} is not among the model's {self._vocabulary.size}")

    def _require_prompt(self, prompt: Prompt, field: str) -> None:
        if not prompt.token_ids:
            raise BadRequest(field, "the prompt has no tokens")
        self._require_room(len(prompt.token_ids), field)
        self._require_known_tokens(**{field: prompt.token_ids})

    def _generations(
        self, request: GenerationFields, replies: Replies, prompt: Prompt, **constraints: Any
    ) -> list[Generation]:
        self._require_known_tokens(logit_bias=request.logit_bias, stop_token_ids=request.stop_token_ids)
        ends = () if request.ignore_eos else self._vocabulary.stop_tokens
        sampling = Sampling(
            **self._defaults.sampling
            | request.model_dump(include=set(SETTINGS_WITH_DEFAULTS), exclude_none=True),
            prompt_ignore_length=request.prompt_ignore_length,
            logit_bias=request.logit_bias,
            stop_tokens=tuple(dict.fromkeys((*ends, *request.stop_token_ids))),
            min_tokens=request.min_tokens,
            logprobs=replies.logprobs,
            **constraints,
        )
        seed = secrets.randbits(64) if request.seed is None else request.seed
        limit = self._max_tokens(request, replies, prompt)
        return [
            Generation(prompt, dataclasses.replace(sampling, seed=seed + index), limit, request.cache_salt)
            for index in range(replies.count)
        ]

    def _checked(self, grammar: Json | None, field: str) -> Grammar | None:
        try:
            return self._grammars.checked(grammar) if grammar else None
        except GrammarError as cause:
            raise BadRequest(field, str(cause)) from None

    def completion_job(
        self,
        request: GenerationFields,
        prompts: Sequence[Prompt],
        replies: Replies,
        output: OutputFormat | None,
    ) -> Job:
        for prompt in prompts:
            self._require_prompt(prompt, "prompt")
        grammar = output and self._checked(output.grammar, output.field)
        generations = [
            one for prompt in prompts for one in self._generations(request, replies, prompt, grammar=grammar)
        ]
        return Job(request, generations, sum(len(prompt.token_ids) for prompt in prompts))

    def _grammar(
        self, conversation: Conversation, template: ChatTemplate, rendered: Rendered
    ) -> Grammar | None:
        if conversation.must_call and not conversation.callable_tools:
            raise BadRequest("tool_choice", "it asks for a tool that is not among the request's tools")
        syntax = template.call_syntax if constrains_calls(conversation) else ToolCalls.NONE
        field = "tool_choice" if conversation.tool_choice is ToolChoice.NONE else "tools"
        if conversation.output_format and not conversation.must_call:
            field = conversation.output_format.field
        reasoning = {
            "opened": rendered.starts_in_reasoning,
            "optional": rendered.may_open_reasoning and template.knows_reasoning,
        }
        try:
            return self._checked(reply_grammar(conversation, syntax, **reasoning), field)
        except BadRequest:
            if not conversation.must_call:
                raise
            # A tool that is not strict need not have a schema that xgrammar takes.
            return self._checked(reply_grammar(conversation, syntax, **reasoning, loose=True), field)

    def _thinking_budget(
        self, request: ConversationFields, conversation: Conversation, template: ChatTemplate, limit: int
    ) -> int | None:
        in_kwargs = request.chat_template_kwargs.get("thinking_budget")
        if in_kwargs is not None and (type(in_kwargs) is not int or in_kwargs < 0):
            raise BadRequest("chat_template_kwargs.thinking_budget", "it must be a whole number, 0 or more")
        given = (
            request.thinking_token_budget,
            request.thinking_budget_tokens,
            conversation.thinking_budget,
            in_kwargs,
        )
        if budgets := [budget for budget in given if budget is not None]:
            return min(budgets)
        if conversation.effort is None or template.reads("reasoning_effort"):
            return None
        if conversation.effort not in _EFFORTS:
            raise BadRequest("reasoning_effort", f"it must be one of {', '.join(_EFFORTS)}")
        share, most = _EFFORT_BUDGETS.get(conversation.effort, (0, 0))
        return min(int(share * limit), most) if most else None

    def conversation_job(
        self,
        request: ConversationFields,
        conversation: Conversation,
        replies: Replies,
        token_ids: list[int] | None = None,
    ) -> Job:
        """`token_ids` take the place of the rendered conversation."""
        template = self._template_for(request, conversation.field)
        if token_ids is None:
            prompt, rendered = self.rendered(request, conversation)
            self._require_prompt(prompt, conversation.field)
        else:
            prompt = self.tokenized(token_ids, request, "prompt_token_ids")
            self._require_prompt(prompt, "prompt_token_ids")
            rendered = Rendered.of(self._vocabulary.decode(prompt.token_ids))
        max_tokens = self._max_tokens(request, replies, prompt)
        budget = self._thinking_budget(request, conversation, template, max_tokens)
        may_reason = rendered.starts_in_reasoning or rendered.may_open_reasoning
        generations = self._generations(
            request,
            replies,
            prompt,
            grammar=self._grammar(conversation, template, rendered),
            thinking_budget=budget if may_reason else None,
            starts_in_reasoning=rendered.starts_in_reasoning,
        )
        reply_format = ReplyFormat(
            rendered.starts_in_reasoning,
            rendered.may_open_reasoning,
            {tool.name: tool.parameters for tool in conversation.callable_tools},
            conversation.one_call,
            conversation.must_call,
        )
        return Job(request, generations, len(prompt.token_ids), reply_format)
