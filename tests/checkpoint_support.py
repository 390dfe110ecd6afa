import json

import peft
import torch

import skerry
from support import SENTENCE, Oracle


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_adapter(base, directory, **options):
    """Save a random adapter, and return the adapted model's score as peft computes it without merging."""
    oracle = Oracle(base)
    unadapted = oracle.log_prob(SENTENCE, " a")
    torch.manual_seed(1)
    oracle.network = peft.get_peft_model(oracle.network, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))
    with torch.no_grad():
        for weight in oracle.network.parameters():
            if weight.requires_grad:
                weight.add_(0.2 * torch.randn_like(weight))
    oracle.network.save_pretrained(directory)
    oracle.network.eval().requires_grad_(False)
    adapted = oracle.log_prob(SENTENCE, " a")
    assert abs(adapted - unadapted) > 0.05
    return adapted


def compute_full_score(model):
    return skerry.load(model).explain(SENTENCE, target=" a", top_k=0).full_score
