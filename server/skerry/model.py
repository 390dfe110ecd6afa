"""The interface that a model in this process and a model behind a server share."""

import threading
from abc import ABC, abstractmethod
from typing import Self, Unpack

from skerry.call import Call, Partial, Progress
from skerry.keywords import ExplainOptions, PredictOptions
from skerry.options import parse_options
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation, Info, Prediction


class Model(ABC):
    """Made by `skerry.load` or `skerry.connect`. Safe to share between threads."""

    def explain(
        self,
        text: str | None = None,
        *,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        progress: Progress | None = None,
        partial: Partial | None = None,
        **options: Unpack[ExplainOptions],
    ) -> Explanation:
        """Find the features of a prompt that together move the target's score.

        Args:
            text: The prompt.
            timeout: Past this many seconds, the call raises `TimeoutError`.
            cancel: Once it is set, the call raises `Cancelled`.
            progress: Called with the token positions done and their total.
            partial: Called with an `Explanation` once the target is known, and with another once it has `parts`.
            text_pair: A classifier's second text. Spans are then (0 or 1, start, end).
            token_ids: The prompt as tokens, in place of `text`. Spans then count tokens.
            messages: The prompt as a chat: each has a "role", a "content" (text, or a list of text parts) and
                optionally "frozen", "tool_calls", "tool_call_id" and "name". Spans are then (message, start, end).
            tools: The chat's tool definitions, in OpenAI's format.
            target_message: In place of `target`, the index of an assistant message; a negative one counts from the
                end. The chat is cut before it.
            chat_template_kwargs: Booleans, numbers and strings for the chat's template, such as "enable_thinking".
            max_new_tokens: With no target, the most tokens for the model to write. Default: 1, or 32 in a chat.
            stop: Texts at which the model's own answer ends.
            target: The continuation to explain, of any length. Default: the model's own, chosen greedily.
                For a classifier it is a label's name, and by default the likeliest label.
            target_token_ids: In place of `target`. A label's one token id is its index.
            contrast: Explain "target rather than this".
            contrast_token_ids: In place of `contrast`.
            top_k: Pairs to merge into islands; 0 gives single features. Default: min(6, features / 2).
            granularity: How to split the prompt into features. Default: "auto".
            features: (start, end) spans to explain, in place of a granularity.
            frozen: (start, end) spans that stay in place.
            score: What to measure of the target. Default: "log_prob"; "log_odds" of a label; "logit" of a score.
            baseline: What stands in for a masked feature. Default: "_".
            baseline_token_id: In place of `baseline`.
            delete: In place of a baseline, remove a masked feature with its space or line break.
            sides: "in_context" leaves `alone` out, which halves the work. Default: "both".
            quick: Only estimate the sources of each part of the target. The result then has no features.
            levels: Also return the islands for every `top_k` at which they change.
            screen: Choose the pairs from estimates, which is faster. Every number returned stays exact.
            all_pairs: Also return every pair, exactly, without merging more of them.
            resamples: In place of a baseline, average over this many draws of random words.
            seed: Decides those draws. Default: 0.
            max_positions: The work that "auto" or `quick` may spend.
            cache_scope: Reuse work between requests with this scope.
            literal: Move and add no space, and read no lone special token's text as that token.
            special_tokens: Read text such as "<|im_start|>" as special tokens.
            offset_unit: The unit of spans, in and out. Default: "code_point".
        """
        request = parse_options(ExplainRequest, {"text": text, **options})
        return self.run_explain(request, Call(timeout, cancel, progress, partial))

    def predict(
        self,
        text: str | None = None,
        *,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        **options: Unpack[PredictOptions],
    ) -> Prediction:
        """List the likeliest next tokens, or a classifier's labels, and score targets.

        Args:
            text: The prompt.
            timeout: Past this many seconds, the call raises `TimeoutError`.
            cancel: Once it is set, the call raises `Cancelled`.
            text_pair: A classifier's second text.
            token_ids: The prompt as tokens, in place of `text`. Spans then count tokens.
            messages: The prompt as a chat, as for `explain`.
            tools: The chat's tool definitions, in OpenAI's format.
            target_message: In place of `targets`, the index of an assistant message to score, as for `explain`.
            chat_template_kwargs: Booleans, numbers and strings for the chat's template.
            max_new_tokens: Also return the model's own greedy `continuation`, of at most this many tokens.
            stop: Texts at which that continuation ends.
            max_candidates: How many next tokens or labels to list. Default: 20.
            targets: Continuations to score whole, or labels, however unlikely.
            masked: (start, end) spans to mask as `explain` would.
            baseline: What stands in for a masked span. Default: "_".
            baseline_token_id: In place of `baseline`.
            delete: In place of a baseline, remove a masked span with its space or line break.
            literal: Move and add no space, and read no lone special token's text as that token.
            special_tokens: Read text such as "<|im_start|>" as special tokens.
            offset_unit: The unit of spans. Default: "code_point".
        """
        return self.run_predict(parse_options(PredictRequest, {"text": text, **options}), Call(timeout, cancel))

    @abstractmethod
    def info(self) -> Info:
        """The model that answers, the device really in use, and the limits."""

    @abstractmethod
    def run_explain(self, request: ExplainRequest, call: Call) -> Explanation: ...

    @abstractmethod
    def run_predict(self, request: PredictRequest, call: Call) -> Prediction: ...

    @abstractmethod
    def close(self) -> None:
        """Free the model, or close the connection. Later calls raise `Unavailable`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
