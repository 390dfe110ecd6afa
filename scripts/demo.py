"""`make run`: starts a server, explains one sentence over gRPC, and stops."""

import skerry
from launch import Server
from skerry.convert.locate import locate_model
from skerry.view import terminal

locate_model("gpt2")  # Downloads here, where the progress bar shows.
with Server("--model", "gpt2") as server, skerry.connect(server.address) as model:
    explanation = model.explain("yesterday my buddies and I stayed up all night watching the", target=" Super")
    print(terminal.render_explanation(explanation, *terminal.probe_stdout()))
    print(f"\nExplained over gRPC at {server.address} in {explanation.usage.compute_ms:.0f} ms.")
