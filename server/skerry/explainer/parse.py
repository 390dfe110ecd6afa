"""The parse stage: tokenizes a request. This module has the logic that all kinds of model share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from skerry.call import Call
from skerry.contract import Shape, Tokens
from skerry.errors import make_field_error
from skerry.explainer.generate import GreedyDecoder, LabelSelector
from skerry.explainer.limits import SizeLimits
from skerry.models.manifest import Generation
from skerry.requests import ExplainRequest, PredictRequest, Request
from skerry.text import random_words
from skerry.text.chat import Chat, ChatTemplate
from skerry.text.features import FeatureSpan, Splitter
from skerry.text.masking import EMPTY_BASELINE, Masking
from skerry.text.outputs import Outputs
from skerry.text.prompt import Prompt
from skerry.text.random_words import BaselineTokens
from skerry.text.token_codec import TokenCodec
from skerry.text.tokenizer import Tokenizer


class TextField(NamedTuple):
    """A request field that holds either text or tokens."""

    field: str
    text: str
    tokens: Tokens = ()


class Continuation(NamedTuple):
    """A target or a contrast."""

    as_typed: Tokens
    choices: tuple[
        Tokens, ...
    ]  # With and without a leading space, if that is ambiguous. The more probable one is scored.


@dataclass(frozen=True)
class ParsedRequest:
    """A tokenized request, in which the ambiguities that need the model are unresolved."""

    prompt: Prompt
    continuations: list[Continuation]  # The targets, then any contrast.
    masking: Masking
    generator: GreedyDecoder | LabelSelector | None  # Set if the model must produce an answer.
    restorable_space: Tokens  # The prompt's stripped trailing space, restored if the model predicts it.
    outputs: Outputs
    has_prefill: bool = False  # The prompt ends in the text of an assistant's message.

    def restore_space(self) -> ParsedRequest:
        as_typed = [Continuation(each.as_typed, (each.as_typed,)) for each in self.continuations]
        prompt = self.prompt.append_space(*self.restorable_space)
        return replace(self, prompt=prompt, continuations=as_typed, restorable_space=())

    @cached_property
    def max_lengths(self) -> tuple[int, ...]:
        """The maximum token counts of the generated answer, if there is one, and of each continuation."""
        return self._select_lengths(max)

    @property
    def min_lengths(self) -> tuple[int, ...]:
        return self._select_lengths(min)

    @property
    def max_suffix_length(self) -> int:
        """The maximum number of tokens that follow the prompt."""
        return len(self.restorable_space) + max(self.max_lengths, default=0) * self.outputs.continues_prompt

    @cached_property
    def overhead_positions(self) -> int:
        """An upper bound on the positions of the tokenizations that resolving scores and discards."""
        return sum(max(map(len, each.choices)) - 1 for each in self.continuations if len(each.choices) > 1)

    def split_units(self, request: ExplainRequest) -> list[FeatureSpan]:
        """Split the prompt into the units that may become features."""
        splitter = Splitter(self.prompt, request.frozen)
        if request.resolved_granularity == "custom":
            return splitter.select_spans(request.features, "features")
        return splitter.split(request.resolved_granularity)

    def get_shape(self, features: Sequence[FeatureSpan]) -> Shape:
        """Return the shape of `features` with the longest prompt and continuations that resolving can choose."""
        shape = self.masking.compute_shape(self.prompt.tokens + self.restorable_space, features, self.max_lengths)
        return replace(shape, continues_prompt=self.outputs.continues_prompt)

    def _select_lengths(self, select: Callable[[Iterable[int]], int]) -> tuple[int, ...]:
        answer = [select([1, self.generator.max_new_tokens])] if self.generator else []
        as_typed = bool(self.restorable_space)
        variants = (each.choices + (each.as_typed,) * as_typed for each in self.continuations)
        return (*answer, *(select(map(len, each)) for each in variants))


@dataclass(frozen=True)
class Parser(ABC):
    tokenizer: Tokenizer
    vocab_size: int
    context_tokens: int
    generation: Generation | None

    def parse_explain(self, request: ExplainRequest, call: Call) -> ParsedRequest:
        def collect(name: str, text: str, tokens: Tokens) -> list[TextField]:
            return [TextField(f"{name}_token_ids" if tokens else name, text, tokens)] if text or tokens else []

        self.outputs.resolve_score(request.score)  # Rejects a score that the model lacks.
        self._check_request(request)
        target = collect("target", request.target, request.target_token_ids)
        contrast = collect("contrast", request.contrast, request.contrast_token_ids)
        parsed = self._parse(request, [*target, *contrast], bool(target), True, call)
        if request.resamples:
            return replace(parsed, masking=Masking(self.tokenizer, self.common_words, request.resamples, request.seed))
        return parsed

    def parse_predict(self, request: PredictRequest, call: Call) -> ParsedRequest:
        self._check_request(request)
        targets = [TextField("targets", text) for text in request.targets]
        return self._parse(request, targets, bool(targets), False, call)

    @property
    @abstractmethod
    def outputs(self) -> Outputs: ...

    @cached_property
    def limits(self) -> SizeLimits:
        return SizeLimits(self.context_tokens)

    @cached_property
    def codec(self) -> TokenCodec:
        return TokenCodec(self.tokenizer, self.vocab_size)

    @cached_property
    def common_words(self) -> list[BaselineTokens]:
        return random_words.find_common_words(self.tokenizer, self.vocab_size)

    @abstractmethod
    def _parse(
        self, request: Request, fields: Sequence[TextField], has_target: bool, needs_target: bool, call: Call
    ) -> ParsedRequest:
        """Parse the prompt and the continuations in `fields`. If a needed target is missing, the model produces it."""

    @cached_property
    def _end_tokens(self) -> frozenset[int]:
        return frozenset(self.generation.end_tokens) if self.generation else self.tokenizer.special_ids

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.generation is None:
            raise make_field_error("messages", "a model directory of format 1 has no chat template; export it again")
        if not self.generation.chat_template:
            raise make_field_error("messages", "the model has no chat template; send text, or load a chat model")
        return ChatTemplate(self.generation.chat_template, self.generation.named_tokens, self.tokenizer)

    def _parse_token_ids(self, request: Request) -> Prompt:
        text, offsets = self.tokenizer.decode_with_offsets(request.token_ids)
        return Prompt(text, request.token_ids, offsets, self.tokenizer.special_ids, None, request.offset_unit)

    def _tokenize_chat(self, request: Request, chat: Chat, length: int) -> Prompt:
        tokens, offsets = self.tokenizer.encode_chat(chat.tokenizer_input[:length])
        self._check_tokens("messages", tokens)
        special_ids = self.tokenizer.special_ids
        return Prompt(chat.text[:length], tokens, offsets, special_ids, None, request.offset_unit, chat.contents)

    def _takes_no_space(self, text: str, tokens: Tokens) -> bool:
        """Whether `text` begins with a special token, or names one token. No space is added before either."""
        return tokens[0] in self.tokenizer.special_ids or self.codec.parse_token(text) is not None

    def _build_masking(self, request: Request) -> Masking:
        if request.delete:
            return Masking(self.tokenizer, [EMPTY_BASELINE], fallback_tokens=self._fallback_tokens)
        text = request.baseline or "_"
        if request.baseline_token_id is not None:
            bare: Tokens = (request.baseline_token_id,)
        else:
            bare = self._encode(request, "baseline", text)
        takes_no_space = request.baseline_token_id is not None or self._takes_no_space(text, bare)
        spaced = bare if takes_no_space else self._encode(request, "baseline", " " + text.removeprefix(" "))
        return Masking(self.tokenizer, [BaselineTokens(bare, spaced)], baseline=self.tokenizer.decode(bare))

    @cached_property
    def _fallback_tokens(self) -> Tokens:
        """The input if `delete` leaves no token: the model's start token, or else its end-of-text token."""
        tokens = self.tokenizer.start_tokens or sorted(self._end_tokens or self.tokenizer.special_ids)
        if not tokens:
            raise make_field_error("delete", "the model has no start or end token to replace an empty prompt")
        return (tokens[0],)

    def _encode(self, request: Request, field: str, text: str) -> Tokens:
        named = None if request.literal else self.codec.parse_token(text)
        tokens = self.tokenizer.encode_continuation(text, request.special_tokens) if named is None else (named,)
        self._check_tokens(field, tokens)
        return tokens

    def _check_tokens(self, field: str, tokens: Tokens) -> None:
        self.limits.check_context(field, len(tokens), "tokens")
        if not tokens:
            raise make_field_error(field, "the model's tokenizer produces no token for it")
        if max(tokens) >= self.vocab_size:
            raise make_field_error(field, f"a token id lies outside the vocabulary of {self.vocab_size} tokens")

    def _check_request(self, request: Request) -> None:
        self.limits.check_request(request)
        if request.baseline_token_id is not None:
            self._check_tokens("baseline_token_id", (request.baseline_token_id,))
        if request.token_ids:
            self._check_tokens("token_ids", request.token_ids)
        if request.tools and not request.messages:
            raise make_field_error("tools", "only a chat has tools; give messages too")
        if (index := request.target_message) is None:
            return
        if not self.outputs.continues_prompt:
            raise make_field_error("target_message", "the model is a classifier, so its target is a label")
        count = len(request.messages)
        if not -count <= index < count:
            raise make_field_error("target_message", f"index {index} is out of range for {count} messages")
        if (role := request.messages[index].role) != "assistant":
            raise make_field_error("target_message", f"message {index} has the role {role!r}, not 'assistant'")
        if index % count == 0:
            raise make_field_error("target_message", f"message {index} is the first, so the prompt would be empty")
