"""The parse stage for a classifier: its texts are tokenized unchanged, and its targets are labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from skerry.call import Call
from skerry.contract import strip_padding
from skerry.errors import InvalidRequest, make_field_error
from skerry.explainer.generate import LabelSelector
from skerry.explainer.parse import Continuation, ParsedRequest, Parser, TextField
from skerry.messages import Message
from skerry.models.manifest import Classifier
from skerry.requests import Request
from skerry.results import TEXT_PAIR_ROLES
from skerry.text.classifier_input import build_classifier_prompt, escape_separators
from skerry.text.masking import Masking
from skerry.text.outputs import Labels
from skerry.text.prompt import Prompt

_TEMPLATE_ROLES = "query", "document"
_RENDER_ADVICE = "to bypass the template, send the whole input as text, with special_tokens"


@dataclass(frozen=True)
class LabelParser(Parser):
    classifier: Classifier

    @cached_property
    def outputs(self) -> Labels:
        return Labels(self.classifier.labels, self.classifier.head)

    def _parse(
        self, request: Request, fields: Sequence[TextField], has_target: bool, needs_target: bool, call: Call
    ) -> ParsedRequest:
        for name in ("max_new_tokens", "stop"):
            if getattr(request, name):
                raise make_field_error(name, "the model is a classifier, and generates no text")
        labels = {}
        for field, text, tokens in dict.fromkeys(fields):
            call.check()
            label = self.outputs.check_index(field, tokens) if tokens else self.outputs.find_label(field, text)
            labels[field, text, tokens] = Continuation(label, (label,))
        prompt, masking = self._strip_padding(self._parse_prompt(request)), self._build_masking(request)
        masking = replace(masking, baseline=masking.baseline.strip())  # WordPiece decodes every word with a space.
        if self.classifier.separator in masking.baselines[0].without_space:
            field = "baseline" if request.baseline else "baseline_token_id"
            raise make_field_error(field, "is the token that separates two texts, and cannot replace a word")
        masking = self._handle_padding(request, prompt, masking)
        selector = LabelSelector() if needs_target and not has_target else None
        return ParsedRequest(prompt, [labels[each] for each in fields], masking, selector, (), self.outputs)

    def _parse_prompt(self, request: Request) -> Prompt:
        if request.token_ids:
            return replace(self._parse_token_ids(request), special_ids=self.tokenizer.pinned_ids)
        if request.messages:
            chat = self._template.render(request.messages, request.chat_template_kwargs, False, request.tools)
            return escape_separators(self._tokenize_chat(request, chat, len(chat.text)), self.classifier.separator)
        if not request.text.strip():
            raise make_field_error("text", "the prompt is empty")
        texts = [request.text, request.text_pair] if request.text_pair else [request.text]
        field = "text_pair" if len(request.text_pair) > len(request.text) else "text"
        frame = self.tokenizer.frames[len(texts)]
        if self.classifier.has_pair_template:
            if request.text_pair or not request.special_tokens:
                return self._render_pair(request, field)
            frame = [(), ()]  # The text is a rendered input, which has its own special tokens.
        options = request.special_tokens, request.offset_unit, self.classifier.text_prefix
        prompt, first_token_count = build_classifier_prompt(self.tokenizer, texts, frame, *options)
        self._check_tokens(field, prompt.tokens)
        return escape_separators(prompt, self.classifier.separator, first_token_count)

    def _render_pair(self, request: Request, longer_field: str) -> Prompt:
        """Render `text` and `text_pair` with the chat template, as `CrossEncoder` does."""
        if not request.text_pair:
            raise make_field_error("text_pair", f"the model's template needs a query and a document; {_RENDER_ADVICE}")
        texts = request.text, request.text_pair
        if request.special_tokens and any(token in text for text in texts for token in self.tokenizer.special_tokens):
            raise make_field_error("special_tokens", f"the template reads both texts as plain text; {_RENDER_ADVICE}")
        messages = [Message(role, text) for role, text in zip(_TEMPLATE_ROLES, texts, strict=True)]
        try:
            chat = self._template.render(messages, None, expects_answer=False)
        except InvalidRequest as error:  # It names `messages`, which this request does not have.
            cause = "with the texts as the roles 'query' and 'document', " + str(error).removeprefix("messages: ")
            raise make_field_error("text_pair", cause) from None
        tokens, offsets = self.tokenizer.encode_chat(chat.tokenizer_input)
        self._check_tokens(longer_field, tokens)
        contents = tuple(each._replace(role=role) for role, each in zip(TEXT_PAIR_ROLES, chat.contents, strict=True))
        pinned_ids = self.tokenizer.pinned_ids
        prompt = Prompt(chat.text, tokens, offsets, pinned_ids, request.text, request.offset_unit, contents)
        return escape_separators(prompt, self.classifier.separator)

    def _handle_padding(self, request: Request, prompt: Prompt, masking: Masking) -> Masking:
        """Set `masking.pad_token` if a masked input may end in a decoder's pad token."""
        pad_token, baseline = self.classifier.pad_token, masking.baselines[0]
        last_tokens = prompt.tokens[1:] if request.delete else baseline.without_space[-1:] + baseline.with_space[-1:]
        if self.classifier.is_encoder or pad_token is None or pad_token not in last_tokens:
            return masking
        if getattr(request, "screen", False):
            raise make_field_error("screen", "cannot estimate inputs that end in the model's pad token; omit screen")
        return replace(masking, pad_token=pad_token, fallback_tokens=masking.fallback_tokens or (pad_token,))

    def _strip_padding(self, prompt: Prompt) -> Prompt:
        """A decoder's score is read at the last token that is not its pad token. Later ones have no effect."""
        if self.classifier.is_encoder:
            return prompt
        length = max(len(strip_padding(prompt.tokens, self.classifier.pad_token)), 1)
        text = prompt.text[: min((start for start, _ in prompt.offsets[length:]), default=None)]
        return replace(prompt, text=text, tokens=prompt.tokens[:length], offsets=prompt.offsets[:length])
