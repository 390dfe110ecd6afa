import ast
import random
import signal

import pytest

from skerry.locks import Lock
from support import ROOT


@pytest.fixture
def interrupt_on_alarm():
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield
    signal.signal(signal.SIGALRM, previous_handler)


def acquire_until_interrupted(lock, delay_s):
    signal.setitimer(signal.ITIMER_REAL, delay_s)
    while True:
        with lock:
            pass


def test_an_interrupt_always_releases_the_lock(interrupt_on_alarm):
    lock, rng = Lock(), random.Random(0)
    for _ in range(500):
        with pytest.raises(KeyboardInterrupt):
            acquire_until_interrupted(lock, rng.uniform(1e-4, 3e-4))
        assert not lock.locked()


def test_no_locked_block_contains_a_loop():
    loops = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp
    sources = [text for path in ROOT.glob("server/skerry/**/*.py") if "skerry.locks" in (text := path.read_text())]
    blocks = [node for text in sources for node in ast.walk(ast.parse(text)) if isinstance(node, ast.With)]
    locked = [block for block in blocks if ast.unparse(block.items[0]).endswith(("_lock", "_in_use"))]
    assert len(locked) >= 4
    assert not [ast.unparse(node) for block in locked for node in ast.walk(block) if isinstance(node, loops)]
