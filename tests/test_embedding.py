"""A loaded model inside someone else's process: forks, interrupts, failures and `close`."""

import json
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import skerry
from skerry.contract import Query
from skerry.rpc import wire
from skerry.v1 import explainer_pb2
from support import STORED_MODEL, approx, find_free_port, make_words, wait_until


def run_python(script, *arguments):
    forks_with_threads = "ignore:This process:DeprecationWarning"  # Python warns of any such fork.
    command = [sys.executable, "-W", forks_with_threads, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


FORKS = """
import os, sys, threading, time, skerry
model = skerry.load(sys.argv[1], threads=int(sys.argv[2]), prepare_screen=True)
text = " ".join("abcdefghijklmnopqrst")

def get_results():
    screened = model.explain(text, screen=True, cache_scope="mine")
    return [pair.features for pair in screened.pairs], screened.screened, model.predict(text).candidates[0].text

expected, busy = get_results(), True

def work():
    while busy:
        get_results()

threads = [threading.Thread(target=work) for _ in range(2)]
for number in range(8):
    if number == 1:
        [thread.start() for thread in threads]
    time.sleep(0.013 * number)
    if (child := os.fork()) == 0:
        sys.exit(number < 7 and get_results() != expected)  # It exits as Python does, and the last has used nothing.
    print(os.waitpid(child, 0)[1], flush=True)
busy = False
[thread.join() for thread in threads]
assert get_results() == expected
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_child_works_and_ends_whatever_its_parent_was_doing(tiny_directory, threads):
    assert run_python(FORKS, tiny_directory, threads) == ["0"] * 8


def test_a_forked_child_never_answers_for_files_that_have_changed(tiny_directory, tmp_path):
    script = """
import os, shutil, sys, skerry
directory = shutil.copytree(sys.argv[1], sys.argv[2])
model = skerry.load(directory, threads=2)
os.utime(directory + "/model.safetensors", (0, 0))
if os.fork() == 0:
    try:
        model.predict("Hi")
    except skerry.ModelError as error:
        print(error)
else:
    os.wait()
"""
    assert "changed" in run_python(script, tiny_directory, tmp_path / "copy")


INTERRUPTS = """
import random, signal, sys, threading, skerry
model, rng = skerry.load(sys.argv[1], cache_mb=1), random.Random(0)
text = "the cat sat on a mat"
expected, failures, busy = model.explain(text).full_score, [], True

def run_concurrently():
    try:
        while busy:
            model.predict(text, timeout=60)
            assert abs(model.explain(text, timeout=60, cache_scope="a").full_score - expected) < 1e-4
    except BaseException as error:
        failures.append(error)

other = threading.Thread(target=run_concurrently)
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda event: signal.setitimer(signal.ITIMER_REAL, 0.001)  # Python dropped it, as in a __del__.
for number in range(1000):
    if number == 500:
        other.start()
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.004))
        while True:
            model.predict(text)
            model.explain(text, progress=max, cache_scope=str(rng.randrange(99)))
    except KeyboardInterrupt as error:
        sys.last_value = error  # As a notebook does, which keeps every frame alive.
    assert abs(model.explain(text, timeout=60, cache_scope="a").full_score - expected) < 1e-4
busy = False
other.join()
print(failures, model.backend.queue.get_backlog()[0])
"""


def test_the_next_call_works_after_an_interrupt_at_any_moment():
    assert run_python(INTERRUPTS, STORED_MODEL) == ["[]", "0"]


EXIT_DURING_A_PASS = """
import os, signal, sys, threading, skerry
model = skerry.load("gpt2")
model.explain("Hi")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
if sys.argv[1] == "interrupted":
    interrupt_soon = lambda *_: threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        model.explain("word " * 60, granularity="word", partial=interrupt_soon)
    except KeyboardInterrupt:
        print("interrupted")
else:
    print("idle")
"""


@pytest.mark.parametrize("state", ["idle", "interrupted"])
def test_a_process_with_a_loaded_model_exits_cleanly(state):
    assert run_python(EXIT_DURING_A_PASS, state) == [state]


def test_close_frees_the_model():
    script = """
import psutil, skerry, skerry.explainer.local
memory = lambda: print(psutil.Process().memory_info().rss // 10**6)
memory()
for _ in range(2):
    with skerry.load("gpt2", prepare_screen=True) as model:
        model.explain("Salt and fresh")
        memory()
    memory()
"""
    empty, loaded, closed, _, closed_again = map(int, run_python(script))
    assert max(closed, closed_again) - empty < (loaded - empty) / 4


def test_close_ends_a_running_call(tiny_directory):
    model = skerry.load(tiny_directory)
    with pytest.raises(skerry.Unavailable, match="closed"):
        model.explain(make_words(30), progress=lambda *_: model.close())
    model.close()


def test_explain_inside_a_progress_callback_does_not_wait_for_memory():
    model, inner = skerry.load("gpt2", kv_budget_mb=30), []
    model.explain(make_words(10), progress=lambda *_: inner.append(model.explain("Salt and", timeout=60)))
    assert len(inner) > 2


def test_a_failure_of_onnxruntime_is_a_skerry_error(tiny):
    with pytest.raises(skerry.ModelError, match="onnxruntime failed"):
        tiny.backend.model.run_merged_queries([[Query((10**6,), [], 1)]])
    assert tiny.predict("Hi").candidates


def test_an_enum_value_from_a_newer_server_is_a_skerry_error(tiny):
    message = wire.to_message(explainer_pb2.ExplainResponse, tiny.explain("Hi"))
    message.granularity = 99
    with pytest.raises(skerry.SkerryError, match=r"upgrade.*granularity"):
        wire.to_result(skerry.Explanation, message)


APPLICATION = """
import json, os, skerry
model = skerry.load("gpt2")

def application(environment, respond):
    score = model.explain("Salt and", target=" pepper").full_score
    respond("200 OK", [])
    return [json.dumps([os.getpid(), score]).encode()]
"""


def test_gunicorn_with_preload_serves_from_two_workers_and_stops_cleanly(model, tmp_path):
    (tmp_path / "web.py").write_text(APPLICATION)
    address, results = f"127.0.0.1:{find_free_port()}", {}
    command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", f"--bind={address}", "web"]

    def send_request(_):
        with suppress(urllib.error.URLError), urllib.request.urlopen(f"http://{address}") as response:
            results.update([json.load(response)])

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as master:
        try:
            with ThreadPoolExecutor(4) as pool:
                wait_until(lambda: list(pool.map(send_request, range(4))) and len(results) == 2)
        finally:
            master.terminate()
        log = master.communicate(timeout=120)[1]
    assert list(results.values()) == [approx(model.explain("Salt and", target=" pepper").full_score)] * 2
    assert (master.returncode, log.count("Worker exiting"), "SIGKILL" in log, "ERROR" in log) == (0, 2, False, False)
