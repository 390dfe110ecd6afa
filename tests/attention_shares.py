"""The trace's attention measure, computed with transformers. It runs on transformers 4 and 5."""

from inspect import signature

import torch
from transformers import DynamicCache


def attention_shares(model, tokens, rows):
    """Return each token's fraction of the attention of each of the last `rows` tokens."""
    cache = DynamicCache()  # Without a config, it retains values outside a sliding window.
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # Renamed within 5.
    with torch.no_grad():
        output = model(torch.tensor([list(tokens)]), output_attentions=True, use_cache=True, **{keyword: cache})
    layers, shares = list(zip(output.attentions, cache.layers, strict=True)), 0
    for weights, layer_cache in layers[len(layers) // 2 :]:
        norms = (
            layer_cache.values[0].norm(dim=2).repeat_interleave(weights.shape[1] // layer_cache.values.shape[1], dim=0)
        )
        weighted = weights[0, :, -rows:] * norms[:, None]
        shares += (weighted / weighted.sum(dim=2, keepdim=True)).mean(dim=0).numpy()
    return shares
