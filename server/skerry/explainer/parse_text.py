"""The parse stage for a language model: it normalizes the spaces between a prompt and its targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from skerry.call import Call
from skerry.contract import Tokens
from skerry.errors import make_field_error
from skerry.explainer.generate import GreedyDecoder
from skerry.explainer.parse import Continuation, ParsedRequest, Parser, TextField
from skerry.requests import Request
from skerry.text.outputs import TextOutputs
from skerry.text.prompt import Prompt

_DEFAULT_NEW_TOKENS = 32  # The default in a chat, and with `stop`.


@dataclass(frozen=True)
class TextParser(Parser):
    @cached_property
    def outputs(self) -> TextOutputs:
        return TextOutputs(self.tokenizer, self.codec)

    def _parse(
        self, request: Request, fields: Sequence[TextField], has_target: bool, needs_target: bool, call: Call
    ) -> ParsedRequest:
        for field, _, tokens in fields:
            if tokens:
                self._check_tokens(field, tokens)
        if request.text_pair:
            raise make_field_error("text_pair", "only a classifier takes a second text, and this model continues text")
        if request.target_message is None:
            prompt, moves_space = self._parse_prompt(request, fields)
        else:
            prompt, target = self._split_chat(request, request.target_message)
            fields, has_target, moves_space = [TextField("target_message", "", target), *fields], True, False
        generates = needs_target and not has_target
        if generates and fields and request.messages and not request.max_new_tokens:
            problem = f"in a chat, it would be compared with an answer of up to {_DEFAULT_NEW_TOKENS} tokens"
            raise make_field_error(fields[0].field, f"{problem}; give target, target_message or max_new_tokens")
        distinct = {}
        for each in dict.fromkeys(fields):
            call.check()
            distinct[each] = self._parse_continuation(request, prompt, each, moves_space)

        space = self.tokenizer.encode_continuation(" ", False) if moves_space and not has_target else ()
        capacity = self.context_tokens - len(prompt.tokens)
        if request.max_new_tokens:
            length = len(prompt.tokens) + request.max_new_tokens
            self.limits.check_context("max_new_tokens", length, "tokens of prompt and continuation")
        default_new_tokens = _DEFAULT_NEW_TOKENS if request.stop or (generates and request.messages) else int(generates)
        new_tokens = request.max_new_tokens or min(default_new_tokens, max(capacity - len(space), 1))
        decoding = self.tokenizer, self.codec, self._end_tokens, self.context_tokens
        generator = GreedyDecoder(*decoding, new_tokens, request.stop) if new_tokens else None

        continuations, masking = [distinct[each] for each in fields], self._build_masking(request)
        has_prefill = any(last.role == "assistant" and last.request_text.strip() for last in prompt.contents[-1:])
        parsed = ParsedRequest(prompt, continuations, masking, generator, space, self.outputs, has_prefill)
        if parsed.max_suffix_length > capacity:
            parsed = replace(parsed, restorable_space=())  # The space would not fit the context.
        length = len(prompt.tokens) + parsed.max_suffix_length
        self.limits.check_context(prompt.field, length, "tokens of prompt and target")
        return parsed

    def _parse_prompt(self, request: Request, continuations: Sequence[TextField]) -> tuple[Prompt, bool]:
        """Return the prompt, and whether its trailing space has moved to the continuations."""
        if not (request.token_ids or request.messages or request.text.strip(" ")):
            raise make_field_error("text", "the prompt is empty")
        if not request.messages:
            moves_space = self._should_move_space(request, request.text, continuations)
            return self._tokenize_text(request, request.text[:-1] if moves_space else request.text), moves_space
        chat = self._template.render(request.messages, request.chat_template_kwargs, tools=request.tools)
        ends_in_space = chat.is_continued and chat.text.endswith(" ")  # The template may have trimmed it.
        moves_space = ends_in_space and self._should_move_space(request, request.messages[-1].text, continuations)
        return self._tokenize_chat(request, chat, len(chat.text) - moves_space), moves_space

    def _split_chat(self, request: Request, index: int) -> tuple[Prompt, Tokens]:
        """Return the chat before message `index`, and that message's tokens without the end token."""
        messages = request.messages[: index + 1 or None]
        chat, answer = self._template.render_answer(messages, request.chat_template_kwargs, request.tools)
        tokens, offsets = self.tokenizer.encode_chat(chat.tokenizer_input + answer)
        first = sum(end <= len(chat.text) for _, end in offsets)  # A token that spans the boundary is the target's.
        end_tokens = self._end_tokens & self.tokenizer.special_ids  # A tool call may have its own end token.
        target = tuple(takewhile(lambda token: token not in end_tokens, tokens[first:]))
        if not target:
            raise make_field_error("target_message", f"the model's template renders no text for message {index}")
        self._check_tokens("target_message", target)
        return self._tokenize_chat(request, chat, min(offsets[first][0], len(chat.text))), target

    def _should_move_space(self, request: Request, text: str, continuations: Sequence[TextField]) -> bool:
        """Whether `text` ends in one space that belongs to the next word."""
        if request.literal or not text.endswith(" ") or not text[-2:].strip():
            return False
        # Token ids are literal, so they must already start with the space.
        return all(self.tokenizer.starts_with_space(item.tokens[0]) for item in continuations if item.tokens)

    def _tokenize_text(self, request: Request, text: str) -> Prompt:
        if request.token_ids:
            return self._parse_token_ids(request)
        tokens, offsets = self.tokenizer.encode_prompt(text, request.special_tokens)
        self._check_tokens("text", tokens)
        return Prompt(text, tokens, offsets, self.tokenizer.special_ids, request.text, request.offset_unit)

    def _parse_continuation(self, request: Request, prompt: Prompt, item: TextField, moves_space: bool) -> Continuation:
        if item.tokens:
            return Continuation(item.tokens, (item.tokens,))
        if not item.text:
            raise make_field_error(item.field, "a continuation is empty")
        as_typed = self._encode(request, item.field, item.text)
        separated = item.text.startswith(" ") or prompt.text[-1:].isspace()
        if request.literal or separated or self._takes_no_space(item.text, as_typed):
            return Continuation(as_typed, (as_typed,))
        spaced = self._encode(request, item.field, " " + item.text)
        return Continuation(as_typed, (spaced,) if moves_space else (as_typed, spaced))
