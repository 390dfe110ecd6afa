"""Builds a classifier's manifest entry, and PyTorch's reference logits for the export check."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from skerry.convert.tokenizer import read_tokenizer_config, returns_token_types
from skerry.engine.walk import Nodes
from skerry.errors import ModelError
from skerry.models.checkpoint import TOKENIZER_CONFIG
from skerry.models.config import get_family
from skerry.models.cross_encoder import MODEL_CONFIG, MODULE_CONFIG, CrossEncoderSettings
from skerry.models.manifest import Classifier, Generation
from skerry.models.source import ModelSource
from skerry.results import Head

_HEADS: dict[str, Head] = {"multi_label_classification": "multi_label", "regression": "score"}  # By `problem_type`.
_MIN_LENGTH = 8  # The export's check needs inputs of this many tokens.


def describe_classifier(source: ModelSource, config: Any, tokenizer: Any, generation: Generation) -> Classifier:
    family = get_family(config.model_type)
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise ModelError("the config's id2label must number its labels from 0, without gaps")
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    head = _HEADS.get(config.problem_type, "score" if len(labels) == 1 else "single_label")
    if (head, labels) == ("score", ("LABEL_0",)):
        labels = ("score",)
    has_types = returns_token_types(source, config)
    if has_types and config.model_type == "gpt2":
        raise ModelError(
            "a GPT-2 classifier whose tokenizer returns token_type_ids is not supported: if the model was trained "
            f"without them, set model_input_names to ['input_ids', 'attention_mask'] in {TOKENIZER_CONFIG}"
        )
    has_types = has_types and family.is_encoder and getattr(config, "type_vocab_size", 1) > 1
    separator = _find_separator(tokenizer) if has_types else None
    classifier = Classifier(head, labels, family.is_encoder, separator, family.get_pad_token(config))
    if source.cross_encoder is None:
        return classifier
    _check_padding(source, source.cross_encoder, classifier)
    return _apply_cross_encoder(source.cross_encoder, classifier, tokenizer, generation)


def read_max_length(source: ModelSource) -> int | None:
    """Return the length at which a `CrossEncoder` truncates an input. transformers truncates only on request."""
    if source.cross_encoder is None:
        return None
    max_length = source.cross_encoder.max_length or read_tokenizer_config(source).get("model_max_length")
    if max_length is not None and not (isinstance(max_length, int | float) and max_length >= _MIN_LENGTH):
        raise ModelError(f"max_length {max_length!r} is not supported: it must be at least {_MIN_LENGTH} tokens")
    return None if max_length is None else int(min(max_length, sys.maxsize))


def _apply_cross_encoder(
    settings: CrossEncoderSettings, classifier: Classifier, tokenizer: Any, generation: Generation
) -> Classifier:
    if settings.head == "single_label" and len(classifier.labels) == 1:
        raise ModelError("activation_fn Softmax is not supported with one label: every score would be 1")
    if settings.head == "single_label" or (settings.head and classifier.head == "single_label"):
        classifier = replace(classifier, head=settings.head)  # The head `score` has a sigmoid already.
    if settings.uses_template and generation.chat_template:
        return replace(classifier, has_pair_template=True)  # The template has the default prompt.
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.special and token.content in settings.default_prompt:
            raise ModelError(
                f"a default prompt with the special token {token.content} is not supported: remove "
                f"default_prompt_name from {MODEL_CONFIG}, and start each text with the prompt, using special_tokens"
            )
    return replace(classifier, text_prefix=settings.default_prompt)


def _check_padding(source: ModelSource, settings: CrossEncoderSettings, classifier: Classifier) -> None:
    """Padding leaves the score unchanged only in an encoder, and only after the input."""
    pads_right = read_tokenizer_config(source).get("padding_side", "right") == "right"
    if settings.pads_input and not (classifier.is_encoder and pads_right):
        raise ModelError(
            "processing_kwargs with padding='max_length' or pad_to_multiple_of is not supported, except for an encoder "
            f"with padding_side 'right': remove that key from {MODULE_CONFIG}"
        )


def _find_separator(tokenizer: Any) -> int | None:
    """Return the token after which a pair has token type 1, or None if all tokens have type 0."""
    pair = tokenizer.encode("a", "b")
    if not any(pair.type_ids):
        return None
    first_length = pair.type_ids.count(0)
    is_separated = (
        first_length
        and pair.special_tokens_mask[first_length - 1]
        and pair.ids.index(pair.ids[first_length - 1]) == first_length - 1
    )
    if not is_separated or set(pair.type_ids[first_length:]) != {1}:
        raise ModelError("the tokenizer's token types are not supported: type 1 must begin after a separator token")
    return int(pair.ids[first_length - 1])


def insert_special_tokens(probes: list[Nodes], classifier: Classifier) -> list[Nodes]:
    """Return random `probes` without separators and pad tokens, except for one of each in the first probe."""
    special = [token for token in (classifier.separator, classifier.pad_token) if token is not None]
    plain = next(token for token in range(3) if token not in special)
    inputs = [np.where(np.isin(tokens, special), plain, tokens).astype(np.int32) for tokens in probes]
    middle = len(inputs[0]) // 2
    inputs[0][middle : middle + len(special)] = special
    return inputs


@torch.no_grad()
def compute_reference_logits(classifier: Classifier, model: Any, sequence: Nodes) -> list[float]:
    tokens, types = torch.from_numpy(sequence).long()[None], {}
    if classifier.separator is not None:
        separator_index = [*sequence.tolist(), classifier.separator].index(classifier.separator)
        types["token_type_ids"] = (torch.arange(len(sequence))[None] > separator_index).long()
    logits: list[float] = model(input_ids=tokens, **types).logits[0].tolist()
    return logits
