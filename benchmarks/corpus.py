"""The benchmarks' prompts. A model generated them for this project; only the `tuning` files were used for tuning."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skerry.explainer.local import LocalModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SYSTEM = "You are a helpful assistant."
CHAT_START = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n"
CHAT_REPLY = "<|im_end|>\n<|im_start|>assistant\n"

Options = dict[str, Any]


def read_lines(name: str) -> list[str]:
    text = (Path(__file__).parent / "prompts" / f"{name}.txt").read_text("utf-8")
    return [line.replace("\\n", "\n").replace("\\t", "\t") for line in text.splitlines()]


def encode_text(model: LocalModel, text: str) -> tuple[int, ...]:
    return model.backend.tokenizer.encode_prompt(text, False)[0]


def build_prose(model: LocalModel, n_tokens: int, skip: int = 0) -> str:
    """Return prose of exactly `n_tokens` tokens, starting at sentence index `skip`."""
    return model.backend.tokenizer.decode(encode_text(model, " ".join(read_lines("prose")[skip:]))[:n_tokens])


def iter_token_cases(
    model: LocalModel, names: Sequence[str], lengths: Sequence[int], skip: int = 0
) -> Iterator[Options]:
    """Yield a token-granularity request for each of `lengths`. Each file in `names` supplies an equal span of text.

    The target cycles through the most probable token, the true next token and a random token.
    """
    rng = random.Random(f"{names} {skip}")
    for index, length in enumerate(lengths, skip):
        tokens: tuple[int, ...] = ()
        for file_number, name in enumerate(names, 1):
            text = " ".join((read_lines(name) * 3)[index : index + 8])
            tokens += encode_text(model, "\n" * bool(tokens) + text)
            true_next, tokens = tokens[length * file_number // len(names)], tokens[: length * file_number // len(names)]
        target = [[], [true_next], [rng.randrange(300, 40_000)]][index % 3]
        yield {"token_ids": tokens, "target_token_ids": target, "granularity": "token"}


def iter_word_cases(name: str) -> Iterator[Options]:
    """Yield requests whose features are multi-token words. Every second request has the next two words as target."""
    for index, line in enumerate(read_lines(name)):
        words = line.split()
        target = " " + " ".join(words[16:18]) if index % 2 else ""
        yield {"text": " ".join(words[:16]), "target": target, "granularity": "word"}


def build_chat_request(message: str, reply: str) -> Options:
    """Build a text request in SmolLM2's chat template, which is frozen. `reply` is the assistant prefill."""
    after_message = len(CHAT_START + message)
    frozen = [(0, len(CHAT_START)), (after_message, after_message + len(CHAT_REPLY))]
    return {"text": CHAT_START + message + CHAT_REPLY + reply, "frozen": frozen, "special_tokens": True}


def iter_chat_cases(name: str, has_prefill: bool) -> Iterator[Options]:
    """Yield `messages` requests with a frozen system message, ending with an assistant prefill or a user message.

    The target is the model's next token. In every other chat that ends with the user, it is the next four.
    """
    for index, line in enumerate(read_lines(name)):
        message, _, reply = line.partition(" |")
        messages = [{"role": "system", "content": SYSTEM, "frozen": True}, {"role": "user", "content": message}]
        if has_prefill and reply:
            messages.append({"role": "assistant", "content": reply.strip()})
        yield {"messages": messages, "max_new_tokens": 4 if index % 2 and not has_prefill else 1}


def parse_messages(line: str) -> list[dict[str, str]]:
    """Parse a chat in the form `system: ... || user: ...`."""
    messages = (entry.split(": ", 1) for entry in line.split(" || "))
    return [{"role": role, "content": content} for role, content in messages]
