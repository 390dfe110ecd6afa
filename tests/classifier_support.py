"""Small random classifiers, and transformers as the oracle for any classifier."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from support import ROOT, TINY_TEMPLATE

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
STORED_CLASSIFIER = ROOT / "tests/stored/model-3"  # A random BERT of three labels, which needs no PyTorch or download.

# For each family of encoders, a model with the family's tokenizer class. Decoders get GPT-2's.
TOKENIZERS = {
    "bert": RERANKER,
    "distilbert": SENTIMENT,
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
# The families that the tests create, each with its head's config.
HEADS = {
    "bert": {"problem_type": "multi_label_classification"},
    "distilbert": {"num_hidden_layers": 1},
    "roberta": {},
    "xlm-roberta": {"num_labels": 1},
    "gpt2": {"problem_type": "regression"},
    "llama": {"num_labels": 1},
}


@cache
def _load_tokenizer(name):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, XLMRobertaTokenizerFast

    if name != TOKENIZERS["xlm-roberta"]:
        return AutoTokenizer.from_pretrained(name)
    stored = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
    del stored["model"]["vocab"][8000:], stored["added_tokens"][4:]  # All 250,000 tokens take seconds to load.
    return XLMRobertaTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(stored)))


def save_tiny_classifier(directory, model_type, spread=0.2, auto_class="AutoModelForSequenceClassification", **config):
    """Save a checkpoint with random weights, of three labels unless `config` says otherwise."""
    import torch
    import transformers

    tokenizer = _load_tokenizer(TOKENIZERS.get(model_type, "openai-community/gpt2"))
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 128, "num_labels": 3, "pad_token_id": tokenizer.pad_token_id}
    sizes |= {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 48}
    if model_type not in TOKENIZERS:
        tokenizer.chat_template = TINY_TEMPLATE
        sizes |= {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model_config = transformers.AutoConfig.for_model(model_type, **sizes | config)
    network = getattr(transformers, auto_class).from_config(model_config)
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(spread * torch.randn_like(weight))
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


class LabelOracle:
    """Computes reference logits from text, with transformers."""

    def __init__(self, name, network=None):
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        network = network or AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
        self.network = network.eval().requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def logits(self, text, text_pair=None):
        return self.network(**self.tokenizer(text, text_pair, return_tensors="pt")).logits[0].double().numpy()

    def make_mask_function(self, texts, measure):
        """Return a function of masks over the words of one or two texts. `measure` maps logits to a score."""
        words = np.array(" ".join(texts).split(), object)
        first_word_count = len(texts[0].split())

        def score_mask(mask):
            halves = np.split(np.where(mask, words, "_"), [first_word_count])[: len(texts)]
            return measure(self.logits(*(" ".join(half) for half in halves)))

        return lambda masks: list(map(score_mask, masks))


def predict_logits(model, *arguments, **options):
    """Return the logits of all labels, in the order of their indices."""
    return [label.logit for label in model.predict(*arguments, targets=list(model.info().labels), **options).targets]


def make_log_odds(label):
    return lambda logits: logits[label] - np.logaddexp.reduce(np.delete(logits, label))


def get_effects(result):
    """Return the scores and effects that `explain` and `explain_function` both report."""
    effects = [(group.features, group.alone, group.in_context) for group in (*result.pairs, *result.islands)]
    return [result.full_score, result.baseline_score, effects]
