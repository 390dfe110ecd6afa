"""Type checking of a user's program."""

import re

from mypy import api

from support import ROOT

PROGRAM = """\
import numpy as np
import skerry

model = skerry.load("gpt2", device="cpu", threads=2)
result = model.explain("Hi", top_k=1, granularity="word", frozen=[(0, 1)], timeout=1)
model.predict(token_ids=np.arange(3), targets=[" a"])
page: str = skerry.view.page.to_html(result)
model.explain("Hi", topk=1)  # invalid
model.explain("Hi", granularity="words")  # invalid
model.predict("Hi", targets=" a")  # invalid
skerry.connect().predict("Hi", top_k=1)  # invalid
skerry.load("gpt2", device="tpu")  # invalid
skerry.lod("gpt2")  # invalid
result.island  # invalid
"""


def test_mypy_flags_exactly_the_invalid_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "program.py").write_text(PROGRAM)
    report, _, _ = api.run(["--follow-imports=silent", str(tmp_path / "program.py")])
    flagged = {int(line) for line in re.findall(r"program.py:(\d+): error", report)}
    assert flagged == {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# invalid")}
