"""`make bench-sizes`: the memory and time of an export, a load and a `quick` chat, by the model's size."""

import argparse
import json
import tempfile
from pathlib import Path

import corpus
from footprint import Stage, export_and_load, profile_stages
from measure import print_environment, print_table
from skerry.models.source import ModelSource

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ANSWER_TOKENS = 16  # Small, as is the chat: bfloat16 is slow on a CPU without bfloat16 instructions.

_EXPORT_SCRIPT = """
from skerry.convert.locate import locate_model
locate_model(sys.argv[1])  # Exports the model unless it is cached.
"""
_QUICK_SCRIPT = """
import skerry
model = skerry.load(sys.argv[1], device="cpu")
end_stage()
model.predict("Salt and")
end_stage()
result = model.explain(messages=json.loads(sys.argv[2]), max_new_tokens=int(sys.argv[3]), quick=True)
end_stage([len(result.target_token_ids), result.target])
"""
_GENERATE_SCRIPT = """
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[4])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model.generate(**tokenizer("Salt and", return_tensors="pt"), max_new_tokens=1)
chat = tokenizer.apply_chat_template(
    json.loads(sys.argv[2]), add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
end_stage(length := chat.input_ids.shape[1])
answer = model.generate(**chat, max_new_tokens=int(sys.argv[3]), do_sample=False)[0, length:]
end_stage([len(answer), tokenizer.decode(answer)])
"""


def format_gb(size: int) -> str:
    return f"{size / 1e9:.2f}"


def benchmark_exports(names: list[str]) -> None:
    rows = []
    for name in names:
        ModelSource.find(name).base.fetch_weight_files()  # The download is not timed.
        with tempfile.TemporaryDirectory() as directory:
            export, load = export_and_load(name, Path(directory, "model"))
            weights = Path(directory, "model/model.safetensors").stat().st_size
        sizes = [f"{format_gb(size)} ({size / weights:.2f})" for size in (export.peak, load.allocated)]
        rows.append([name.split("/")[1], format_gb(weights), f"{export.seconds:.0f}", *sizes])
    print_table(["", "float32 weights, GB", "export, s", "its peak, GB (of the weights)", "then loaded, GB"], rows)


def benchmark_chats(names: list[str]) -> None:
    request = (json.dumps(corpus.parse_messages(corpus.read_lines("answers")[0])), ANSWER_TOKENS)

    def build_row(label: str, load_seconds: str, ready: Stage, call: Stage) -> list[object]:
        memory = [format_gb(ready.allocated), format_gb(call.peak), format_gb(call.peak_with_files)]
        return [label, load_seconds, f"{call.seconds:.1f}", *memory, call.result[0], repr(call.result[1])]

    rows = []
    for name in names:
        profile_stages(_EXPORT_SCRIPT, name)
        load, ready, call = profile_stages(_QUICK_SCRIPT, name, *request)
        rows.append(build_row(f"{name.split('/')[1]}, `quick`", f"{load.seconds:.1f}", ready, call))
    for dtype in ("bfloat16", "float32") if LARGE in names else ():
        ready, call = profile_stages(_GENERATE_SCRIPT, LARGE, *request, dtype)
        rows.append(build_row(f"transformers' `generate`, {dtype}, after {ready.result} tokens", "", ready, call))
    header = ["", "load, s", "call, s", "loaded, GB", "peak in the call, GB", "with mapped files", "new tokens", ""]
    print_table(header, rows)


if __name__ == "__main__":
    sections = {"exports": benchmark_exports, "chats": benchmark_chats}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[corpus.SMOL, corpus.SMOL_360M, LARGE])
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    arguments = parser.parse_args()
    print_environment("onnxruntime-gpu", "torch", "transformers")
    for section in arguments.sections:
        sections[section](arguments.models)
