"""Applies a LoRA adapter to its base model with peft, and merges the two."""

import warnings
from typing import Any

from torch import nn

from skerry.errors import ModelError
from skerry.models.checkpoint import ADAPTER_WEIGHTS, Checkpoint
from skerry.models.weights import read_tensor_names

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # It asks for an upgrade that optimum forbids.
    from peft import PeftModel


def load_adapter(model: Any, adapter: Checkpoint) -> Any:
    """Return `model` wrapped with the unmerged `adapter`."""
    read_tensor_names(adapter.fetch_required(ADAPTER_WEIGHTS))  # Without that file, peft would read a pickle.
    head = model.get_output_embeddings()
    try:
        adapted = PeftModel.from_pretrained(model, adapter.directory, torch_device="cpu", strict_adapter_check="error")
    except Exception as error:  # peft and PyTorch raise nothing narrower.
        raise ModelError(f"the adapter of {adapter.name} does not fit its base model: {error}") from error
    if head is not None:  # Merging into a tied head would change the embedding too.
        head.weight = nn.Parameter(head.weight.clone())
    return adapted.eval()


def merge_adapter(adapted: Any) -> Any:
    adapted.config.tie_word_embeddings = False  # The head is already untied, and peft would warn.
    try:
        return adapted.merge_and_unload(safe_merge=True)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise ModelError(f"the adapter cannot be merged into its base model: {error}") from error
