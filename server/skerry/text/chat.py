"""Renders a chat with a model's template, and maps the output back to the messages.

The template runs twice. The original messages give the text. Copies with sentinels (see `sentinels`) must give the same
visible characters, and yield the offsets of each content and of the tokens that the template itself wrote.
"""

import json
import re
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from skerry.errors import InvalidRequest, make_field_error
from skerry.messages import Message, Tool
from skerry.text import sentinels
from skerry.text.prompt import Content
from skerry.text.template import Template, TemplateRejection
from skerry.text.tokenizer import TEMPLATE_TOKEN, Tokenizer
from skerry.text.tools import CALL_FORMATS, Variables, build_variables, check_nothing_dropped, map_strings

_ROLE = re.compile("system|user|assistant", re.IGNORECASE)
_INLINE_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}  # A model generates these in its answer.
_MARKUP_PUNCTUATION = re.compile(r"[<>\[\]|｜]")
_PREFILL_END = sentinels.END + " "  # If the space is rendered too, the template does not trim contents.
_PREFILL_DROPPED = "the model's template drops part of the last message, so it cannot be continued"


class Chat(NamedTuple):
    text: str
    tokenizer_input: str  # `text`, with the template's markup escaped for `Tokenizer.encode_chat`.
    contents: tuple[Content, ...]
    is_continued: bool  # `text` ends in the last message's content.


class _Rendering(NamedTuple):
    text: str
    tokenizer_input: str
    marked_output: sentinels.MarkedOutput
    visible_offsets: Sequence[int]  # The offset in `text` of each visible character.


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._template = Template(source, named_tokens)
        tags = [text.strip() for text in self._template.literals if _is_tag(text)]
        self._tags = re.compile(f"({sentinels.build_alternation([*tags, *tokenizer.markup])})")  # Never split a token.
        self._markup = re.compile(sentinels.build_alternation(tokenizer.markup))
        self._before_token = re.compile(f"(?<!{sentinels.PLAIN})(?={self._markup.pattern})")

        # A template has its turn markers as literals, or builds them from a role, as in `'<|' + role + '|>'`.
        template_text = "\n".join([*self._template.literals, *named_tokens.values()])
        turn_markers = {text for text in tokenizer.markup if text in template_text or _ROLE.search(text)} - _INLINE_TAGS
        control_tokens = {*turn_markers, *tokenizer.special_tokens}
        self._before_plain = re.compile(f"(?={sentinels.build_alternation(control_tokens)})")
        self._before_plain_data = re.compile(f"(?={sentinels.build_alternation(control_tokens | _INLINE_TAGS)})")

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        expects_answer: bool = True,
        tools: Sequence[Tool] = (),
    ) -> Chat:
        """Render `messages`. With `expects_answer`, add the generation prompt or continue a last assistant message."""
        is_continued = expects_answer and messages[-1].role == "assistant"
        if is_continued and messages[-1].tool_calls:
            problem = "the last message has tool_calls, so it cannot be continued"
            raise make_field_error(
                "messages", f"{problem}; set target_message=-1 to make it the target, or add the results"
            )
        variables = self._complete_variables(variables, add_generation_prompt=expects_answer and not is_continued)
        rendering = self._render_twice(messages, tools, variables, is_continued)
        return self._locate_contents(messages, rendering, is_continued)

    def render_answer(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None, tools: Sequence[Tool]
    ) -> tuple[Chat, str]:
        """Return the chat before the last message, and that message's text, escaped as `Chat.tokenizer_input` is."""
        history = messages[:-1]
        variables = self._complete_variables(variables, add_generation_prompt=True)
        prompt = self._render_twice(history, tools, variables)
        chat = self._locate_contents(history, prompt, is_continued=False)
        variables["add_generation_prompt"] = False
        full = self._render_twice(messages, tools, variables)

        # A template may render earlier turns differently once the answer follows, so align on the last shared content.
        shared = prompt.marked_output.content_ends.keys() & full.marked_output.content_ends.keys()
        anchor = max(shared, key=prompt.marked_output.content_ends.__getitem__, default=None)
        generation_prompt, answer = _get_text_after(prompt, anchor), _get_text_after(full, anchor)
        if not answer.startswith(generation_prompt):
            problem = "the model's template starts this message differently from a new answer"
            raise make_field_error("target_message", f"{problem}; remove it from messages, and give its text as target")
        placeholder = self._render_twice([*history, Message("assistant", "a")], tools, variables)
        return chat, answer.removeprefix(generation_prompt).removesuffix(_get_text_after(placeholder, len(history)))

    def _complete_variables(self, variables: Mapping[str, Any] | None, add_generation_prompt: bool) -> Variables:
        variables = variables or {}
        builtins = {"add_generation_prompt": add_generation_prompt, "strftime_now": datetime.now().strftime}
        if reserved := variables.keys() & {"messages", *builtins, *self._template.global_names}:
            raise make_field_error("chat_template_kwargs", f"the variable {min(reserved)!r} is reserved")
        _reject_reserved("chat_template_kwargs", dict(variables))
        return {**variables, **builtins}

    def _render_twice(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Variables, is_continued: bool = False
    ) -> _Rendering:
        """Run the template on the messages as sent and on marked copies, and check that the two outputs agree."""
        chat, rendered = self._render_marked(messages, tools, variables, is_continued)
        check_nothing_dropped(chat, lambda probed: self._run_template(variables | probed))
        if is_continued:
            chat["messages"][-1]["content"] += _PREFILL_END
        text = self._run_template(variables | chat)
        if is_continued:
            text = _truncate_after_prefill(text)

        marked_output = sentinels.MarkedOutput(self._before_token.sub(sentinels.TOKEN, rendered))
        if not is_continued and marked_output.text != sentinels.remove_white_space(text):
            self._find_contents(messages, marked_output, is_continued)  # Its error names the message.
            sentinels.reject_rewritten("a content")
        offsets = array("i", (match.start() for match in re.finditer(r"\S", text)))
        return _Rendering(text, self._escape_tokens(text, offsets, marked_output), marked_output, offsets)

    def _render_marked(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Variables, is_continued: bool
    ) -> tuple[Variables, str]:
        """Return the unmarked variables in the first call format that the template accepts, and the marked output."""
        contents = {
            index: self._mark_plain(sentinels.mark_content(index, segments))
            for index, segments in self._split_contents(messages, is_continued).items()
        }
        marked_variables = {
            name: self._mark_plain(value) for name, value in variables.items() if isinstance(value, str)
        }
        errors = []
        for call_format in CALL_FORMATS if any(message.tool_calls for message in messages) else CALL_FORMATS[:1]:
            chat = build_variables(messages, tools, call_format)
            for field, value in chat.items():
                _reject_reserved(field, value)
            marked = map_strings(self._mark_plain_data, chat)
            for index, content in contents.items():
                marked["messages"][index]["content"] = content
            try:
                rendered = self._run_template(variables | marked_variables | marked)
                return chat, rendered.replace(sentinels.ESCAPED_PLAIN, sentinels.PLAIN)
            except InvalidRequest as error:
                errors.append(error)
        raise errors[0]

    def _split_contents(self, messages: Sequence[Message], is_continued: bool) -> dict[int, list[sentinels.Segment]]:
        """Return the segments of each content that is not blank, or is continued, by message index."""
        return {
            index: sentinels.split_content(message.text, self._tags)
            for index, message in enumerate(messages)
            if message.text.strip() or (is_continued and index == len(messages) - 1)
        }

    def _find_contents(
        self, messages: Sequence[Message], marked_output: sentinels.MarkedOutput, is_continued: bool
    ) -> dict[int, sentinels.ContentMatch]:
        """Locate each content. Skip one that the template replaces with its message's tool calls."""
        return {
            index: marked_output.find_content(index, segments)
            for index, segments in self._split_contents(messages, is_continued).items()
            if index in marked_output.content_ends or not messages[index].tool_calls
        }

    def _locate_contents(self, messages: Sequence[Message], rendering: _Rendering, is_continued: bool) -> Chat:
        text, tokenizer_input, marked_output, visible_offsets = rendering
        matches = self._find_contents(messages, marked_output, is_continued)
        if is_continued:
            prefill = matches[len(messages) - 1]
            if marked_output.text[: prefill.end] != sentinels.remove_white_space(text):
                sentinels.reject_rewritten("a content")
            if len(prefill.request_offsets) < len(sentinels.remove_white_space(messages[-1].text)):
                raise make_field_error("messages", _PREFILL_DROPPED)
        return Chat(text, tokenizer_input, _build_contents(messages, matches, text, visible_offsets), is_continued)

    def _mark_plain(self, text: str) -> str:
        """Mark the special tokens and turn markers in a user's text, so that they are encoded as plain text."""
        return self._before_plain.sub(sentinels.PLAIN, text)

    def _mark_plain_data(self, text: str) -> str:
        """Mark a string of a tool or a call, so that it cannot end a call or form a token with the template's text."""
        if not _MARKUP_PUNCTUATION.search(text):
            return self._before_plain_data.sub(sentinels.PLAIN, text)
        start = "" if self._markup.match(text) else sentinels.PLAIN
        return start + self._before_plain_data.sub(sentinels.PLAIN, text) + sentinels.PLAIN

    def _run_template(self, variables: Variables) -> str:
        try:
            return self._template.render(variables)
        except TemplateRejection as rejection:
            reason = str(rejection)
            if sentinels.RESERVED.search(reason):  # The marked run comes first.
                reason = "its reason quotes a content"
            elif (variables["tools"] or any(len(message) > 2 for message in variables["messages"])) and (
                reason not in self._template.literals
            ):
                reason = "its reason may quote a tool, a call or a name"  # Those strings have no sentinels.
            raise make_field_error("messages", f"the model's template rejects this chat: {reason[:200]}") from None

    def _escape_tokens(self, text: str, visible_offsets: Sequence[int], marked_output: sentinels.MarkedOutput) -> str:
        def escape(markup: re.Match[str]) -> str:
            is_token = bisect_left(visible_offsets, markup.start()) in marked_output.token_positions
            return TEMPLATE_TOKEN + markup[0][1:] if is_token else markup[0]

        return self._markup.sub(escape, text)


def _reject_reserved(field: str, value: Any) -> None:
    if sentinels.RESERVED.search(json.dumps(value, ensure_ascii=False)):
        raise make_field_error(field, "a string contains one of the Unicode noncharacters U+FDD0 to U+FDD2")


def _get_text_after(rendering: _Rendering, message_index: int | None) -> str:
    """Return `tokenizer_input` after a message's content, or all of it if the rendering has no such content."""
    visible_count = 0 if message_index is None else rendering.marked_output.content_ends.get(message_index, 0)
    return rendering.tokenizer_input[rendering.visible_offsets[visible_count - 1] + 1 if visible_count else 0 :]


def _is_tag(text: str) -> bool:
    """Return whether `text` has both letters and punctuation, as `</think>` and `/no_think` do."""
    return bool(re.search(r"[^\W\d_]", text) and re.search(r"[^\w\s]", text))


def _truncate_after_prefill(text: str) -> str:
    """Truncate as transformers does: if the template trims contents, strip all trailing white space."""
    end = text.rfind(sentinels.END)
    if end < 0:
        raise make_field_error("messages", _PREFILL_DROPPED)
    return text[:end] if text.startswith(_PREFILL_END, end) else text[:end].rstrip()


def _build_contents(
    messages: Sequence[Message],
    matches: Mapping[int, sentinels.ContentMatch],
    text: str,
    visible_offsets: Sequence[int],
) -> tuple[Content, ...]:
    """Return a `Content` for each message. `visible_offsets` has the offset of each visible character of `text`."""
    contents, end = [], 0
    for index, message in enumerate(messages):
        if index not in matches:  # It is blank, or the template omits it beside tool calls.
            contents.append(Content(message.role, message.text, end, end, message.frozen, (), ()))
            continue
        visible_end, request_offsets = matches[index]
        if visible_end > len(visible_offsets):
            raise make_field_error(
                "messages", f"the model's template puts message {index} after the one to be continued"
            )
        prompt_offsets = visible_offsets[visible_end - len(request_offsets) : visible_end]
        if prompt_offsets:
            leading, trailing = message.text[: request_offsets[0]], message.text[request_offsets[-1] + 1 :]
            start, end = prompt_offsets[0], prompt_offsets[-1] + 1
            start -= len(leading) if leading.isspace() and text.endswith(leading, 0, start) else 0
            end += len(trailing) if trailing.isspace() and text.startswith(trailing, end) else 0
        else:
            start = end = visible_offsets[visible_end] if visible_end < len(visible_offsets) else len(text)
        contents.append(
            Content(message.role, message.text, start, end, message.frozen, request_offsets, prompt_offsets)
        )
    return tuple(contents)
