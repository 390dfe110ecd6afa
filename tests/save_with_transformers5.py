"""Run under transformers 5: saves a small random checkpoint for each case, with what transformers computes for it.

Usage: save_with_transformers5.py DIRECTORY < job.json
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder
from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from attention_shares import attention_shares

SIZES = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA_SIZES = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 128}


def make_tokenizer(model_type, text):
    """Return a tokenizer of the class that the family's checkpoints use."""
    backend = Tokenizer(models.BPE())
    if model_type in ("mistral", "gemma2", "gemma3_text"):
        backend.pre_tokenizer, alphabet = pre_tokenizers.Metaspace(), ["_"]
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=390, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator([text], trainer)
    if model_type in ("llama", "olmo2", "phi3", "smollm3"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        return transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=["<turn>"])
    trained = json.loads(backend.to_str())["model"]
    class_names = {"gpt2": "GPT2", "gpt_neox": "GPTNeoX", "mistral": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen2"}
    tokenizer_class = class_names.get(model_type, "Gemma") + "Tokenizer"
    merges = list(map(tuple, trained["merges"]))
    return getattr(transformers, tokenizer_class)(
        vocab=trained["vocab"], merges=merges, extra_special_tokens=["<turn>"]
    )


def make_encoder_tokenizer(model_type, text):
    """Return a tokenizer of the class that the family's checkpoints use."""
    words, special = sorted(set(text.split())), ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if model_type == "xlm-roberta":
        pieces = [*special, *sorted(set(text.replace(" ", "▁"))), *(f"▁{word}" for word in [*words, "_"])]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if model_type == "roberta":
        pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        return transformers.RobertaTokenizer(vocab={piece: id_ for id_, piece in enumerate(pieces)}, merges=[])
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "_", *words]
    tokenizer_class = transformers.BertTokenizer if model_type == "bert" else transformers.DistilBertTokenizer
    return tokenizer_class(vocab={piece: id_ for id_, piece in enumerate(pieces)})


def save_older_llama_tokenizer(directory, text, byte_level=False, **settings):
    """Save as transformers 4 does: the normalizer adds the space, and the config has `settings` and an added token."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    if byte_level:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)])
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=["_"])
    backend.train_from_iterator([" ".join([word] * 2) for word in text.split()], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(directory / "tokenizer.json"))
    added = {backend.get_vocab_size(): {"content": "<turn>", "special": True, "normalized": False}}
    settings = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added} | settings
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


@torch.no_grad()
def save_randomised(network, directory):
    for weight in network.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    network.save_pretrained(directory)


def save_decoder(directory, text, model_type, config, edit=None, has_stored_head=False, tokenizer=None):
    """Save a random decoder, then apply `edit` to config.json. A value of None removes its key."""
    torch.manual_seed(0)
    sizes = SIZES if model_type == "gpt2" else SIZES | LLAMA_SIZES
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | config))
    save_randomised(network, directory)
    if tokenizer:
        save_older_llama_tokenizer(directory, text, **tokenizer)
    else:
        make_tokenizer(model_type, text).save_pretrained(directory)
    if edit:
        edited = json.loads((directory / "config.json").read_text()) | edit
        kept = {key: value for key, value in edited.items() if value is not None or key not in edit}
        (directory / "config.json").write_text(json.dumps(kept))
    if has_stored_head:
        weights = load_file(directory / "model.safetensors") | {
            "lm_head.weight": torch.randn_like(network.lm_head.weight)
        }
        save_file(weights, directory / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def compute_reference(directory, text, samples, prompts, target):
    network = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    inputs = torch.tensor([prompt + target[:-1] for prompt in prompts])
    target_log_probs = network(inputs).logits[:, -len(target) :].log_softmax(2)[:, range(len(target)), target]
    return {
        "log_probs": network(tokenizer(text, return_tensors="pt").input_ids).logits[0, -1].log_softmax(0).tolist(),
        "scores": target_log_probs.sum(dim=1).tolist(),
        "attention": attention_shares(network, inputs[0], len(target)).tolist(),
        "tokens": [(tokens, tokenizer.decode(tokens[1:])) for tokens in tokenizer(samples).input_ids],
    }


def save_classifier(directory, text, model_type, tokenizer_type=None, last_call=None, template=None, **config):
    torch.manual_seed(0)
    is_encoder = "bert" in model_type
    sizes = SIZES | ({"pad_token_id": int("roberta" in model_type)} if is_encoder else LLAMA_SIZES)
    labels = dict(enumerate("abc"[: config.pop("num_labels", 3)]))
    config = AutoConfig.for_model(model_type, **sizes | config, id2label=labels)
    save_randomised(AutoModelForSequenceClassification.from_config(config), directory)
    tokenizer = (make_encoder_tokenizer if is_encoder else make_tokenizer)(tokenizer_type or model_type, text)
    tokenizer.chat_template = template
    tokenizer.pad_token = tokenizer.pad_token or "<unk>"
    tokenizer(text, **last_call or {})
    tokenizer.save_pretrained(directory)


@torch.no_grad()
def compute_logits(directory, inputs):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    network = AutoModelForSequenceClassification.from_pretrained(directory)
    outputs = {name: network(**tokenizer(*texts, return_tensors="pt")) for name, texts in inputs.items()}
    return {name: output.logits[0].tolist() for name, output in outputs.items()}


def save_cross_encoder(directory, text, activation=None, options=None, module=None, **classifier):
    base = directory.with_suffix(".base")
    save_classifier(base, text, **classifier)
    model = CrossEncoder(str(base), activation_fn=activation and getattr(torch.nn, activation)(), **options or {})
    for name, value in (module or {}).items():
        setattr(model[0], name, value)
    model.save_pretrained(str(directory), create_model_card=False)


def compute_cross_encoder_scores(directory, inputs):
    model = CrossEncoder(str(directory))

    def predict_scores(name, activation=None):
        return model.predict([inputs[name]], activation_fn=activation).ravel().tolist()

    logits = {name: predict_scores(name, torch.nn.Identity()) for name in ("pair", "masked")}
    return logits | {"probabilities": predict_scores("pair")}


def find_classes_with_token_types(source, directory, class_names):
    """Return those of `class_names` with which the tokenizer in `source` returns token_type_ids."""
    shutil.copytree(source, directory)

    def returns_token_types(name):
        (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
        return "token_type_ids" in AutoTokenizer.from_pretrained(directory).model_input_names

    return list(filter(returns_token_types, class_names))


def save_sentencepiece_classifier(directory, converted_directory, text):
    """Save one with only a SentencePiece model as its tokenizer, and a copy that transformers has converted."""
    save_classifier(directory, text, "xlm-roberta")
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with (directory / "sentencepiece.bpe.model").open("wb") as file:
        options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
        SentencePieceTrainer.train(sentence_iterator=iter([text, "_"]), model_writer=file, **options)
    shutil.copytree(directory, converted_directory)
    AutoTokenizer.from_pretrained(converted_directory).save_pretrained(converted_directory)


if __name__ == "__main__":
    assert int(transformers.__version__.split(".")[0]) >= 5
    root, job = Path(sys.argv[1]), json.load(sys.stdin)
    inputs, results = job.pop("inputs"), {}
    for name, case in job.pop("classifiers").items():
        save_classifier(root / f"{name}-classifier", job["text"], **case)
        results[f"{name}-classifier"] = compute_logits(root / f"{name}-classifier", inputs)
    for name, case in job.pop("cross_encoders").items():
        save_cross_encoder(root / f"{name}-reranker", job["text"], **case)
        results[f"{name}-reranker"] = compute_cross_encoder_scores(root / f"{name}-reranker", inputs)
    save_sentencepiece_classifier(root / "sentencepiece", root / "converted", job["text"])
    results["converted"] = compute_logits(root / "converted", inputs)
    class_names = job.pop("tokenizer_classes")
    results["token-types"] = find_classes_with_token_types(root / "bert-classifier", root / "renamed", class_names)
    for name, case in job.pop("cases").items():
        save_decoder(root / name, job["text"], **case)
        results[name] = compute_reference(root / name, **job)
    for name, result in results.items():
        (root / f"{name}.json").write_text(json.dumps(result))
