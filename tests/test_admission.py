"""No request takes more than it was admitted with, or much before that. These tests count work, and time none."""

import random
import socket
import threading
import tracemalloc
from collections import Counter
from contextlib import suppress

import grpc
import numpy as np
import pytest

import extremes
import skerry
from launch import Server
from skerry.call import Call
from skerry.engine.evaluation import InlineExecutor
from skerry.engine.runtime import DecoderRunner
from skerry.method import archipelago
from skerry.options import parse_options
from skerry.requests import ExplainRequest, PredictRequest
from skerry.rpc import wire
from skerry.scheduling.jobs import RequestQueue
from skerry.scheduling.resources import SHORT_COST
from skerry.text import segments, sentences
from skerry.v1 import explainer_pb2
from support import make_words, wait_until

EXPLAIN = "/skerry.v1.Explainer/Explain"


@pytest.fixture(scope="module")
def limited_server(tiny_directory):
    with Server("--model", tiny_directory, "--position-limit", 6000, "--prepare-screen") as server:
        server.limit_memory(2 << 30)
        with grpc.insecure_channel(server.address) as channel:
            yield server, channel


def get_admitted_cost(model, request_type, **options):
    call, run = Call(), model.run_explain if request_type is ExplainRequest else model.run_predict
    run(parse_options(request_type, options), call)
    return call.cost


def test_a_search_at_the_limits_finds_no_work_past_the_admitted_cost(limited_server):
    rng, served = random.Random(0), 0
    for _ in range(150):
        case = extremes.sample_config(rng)
        method, data = extremes.build(case, 256)
        reply_bytes, logged = extremes.send(*limited_server, method, data)
        assert logged["code"] in ("OK", "INVALID_ARGUMENT"), (case, logged)
        assert logged["positions"] <= logged["cost"], case
        assert logged["head_rows"] / 2 <= logged["cost"], case
        assert logged["runs"] <= 10 + logged["cost"] / 10, case
        assert reply_bytes <= 3 * len(data) + 400 * (logged["cost"] + 2), case
        served += logged["code"] == "OK"
    assert served > 50


def test_the_admitted_bound_covers_all_that_the_model_runs(tiny_directory, monkeypatch):
    model, admitted, counted = skerry.load(tiny_directory, position_limit=4000), [], Counter()
    admit, body, head = RequestQueue.admit, DecoderRunner.run_body, DecoderRunner.run_head
    monkeypatch.setattr(RequestQueue, "admit", lambda *arguments: admitted.append(arguments[2]) or admit(*arguments))
    monkeypatch.setattr(
        DecoderRunner,
        "run_body",
        lambda *arguments: counted.update(positions=len(arguments[1].tokens)) or body(*arguments),
    )
    monkeypatch.setattr(
        DecoderRunner, "run_head", lambda *arguments: counted.update(head_rows=len(arguments[1])) or head(*arguments)
    )
    model.backend.get_sketch_runner(InlineExecutor())  # Making it runs the model.
    rng, served = random.Random(1), Counter()
    for _ in range(400):
        case, call = extremes.sample_config(rng), Call(partial=rng.choice([None, id]))
        method, data = extremes.build(case, 256)
        request_type = {"Explain": ExplainRequest, "Predict": PredictRequest}[method]
        admitted.clear()
        counted.clear()
        with suppress(skerry.InvalidRequest):
            options = wire.decode_request_options(getattr(explainer_pb2, request_type.__name__), data, dict)
            getattr(model, f"run_{method.lower()}")(parse_options(request_type, options), call)
            (resources,) = admitted
            reruns_prompt = bool(call.partial) and case["baseline"] == "delete"  # The counter allows that too.
            bound = resources.positions + resources.input_length * reruns_prompt
            assert counted["positions"] == call.positions <= bound, case
            assert counted["head_rows"] == call.head_rows <= 2 * resources.cost == 2 * call.cost, case
            served[method] += 1
    assert min(served.values()) > 30


def test_an_answer_that_ends_early_may_be_explained_by_all_words_within_its_bound(smol):
    call = Call()
    question = "I forgot it again, so please tell me in very few words: what is the capital of France?"
    result = smol.run_explain(
        parse_options(ExplainRequest, {"messages": [{"role": "user", "content": question}], "max_positions": 12_000}),
        call,
    )
    assert (result.focused, len(result.target_token_ids) < 32) == (False, True)
    assert 8_000 < call.positions <= call.cost < 25_000


def test_predicts_cost_counts_the_reply_and_generation(tiny):
    assert get_admitted_cost(tiny, PredictRequest, text="a") < 10
    assert (
        get_admitted_cost(tiny, PredictRequest, text="a", max_candidates=10_000, targets=["a"] * 10_000)
        > 10 * SHORT_COST
    )
    assert get_admitted_cost(tiny, PredictRequest, text="a", max_new_tokens=100) > 10 * SHORT_COST


def test_a_generation_past_the_work_limit_is_rejected(limited_server):
    with pytest.raises(skerry.InvalidRequest, match="generation") as rejection:
        skerry.connect(limited_server[0].address).predict("a", max_new_tokens=200)
    assert (rejection.value.field, rejection.value.reason) == ("max_new_tokens", "WORK_LIMIT")


@pytest.mark.parametrize("name", extremes.oversized())
def test_eight_mebibytes_are_counted_before_they_are_converted(tiny, name):
    method, data = extremes.oversized()[name]
    request_type = {"Explain": ExplainRequest, "Predict": PredictRequest}[method]

    def serve():
        check_counts = tiny.backend.parser.limits.check_counts
        options = wire.decode_request_options(getattr(explainer_pb2, request_type.__name__), data, check_counts)
        getattr(tiny, f"run_{method.lower()}")(parse_options(request_type, options), Call())

    def expect_rejection():
        with pytest.raises(skerry.InvalidRequest):
            serve()

    parse_only = measure_peak_allocation(lambda: getattr(explainer_pb2, request_type.__name__).FromString(data))
    assert measure_peak_allocation(expect_rejection) < parse_only + 5 * len(data)


def measure_peak_allocation(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_large_requests_at_once_take_bounded_memory(limited_server):
    server, channel = limited_server
    server.read_memory("VmHWM")
    before = server.read_memory("VmRSS")
    requests = [data for method, data in extremes.oversized().values() if method == "Explain"]
    calls = [channel.unary_unary(EXPLAIN).future(requests[number % len(requests)]) for number in range(120)]
    assert {call.code().name for call in calls} <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
    assert server.read_memory("VmHWM") - before < 700e6  # They have a gigabyte, and would parse into twenty.


def test_a_compressed_request_is_not_unpacked_past_the_limit(limited_server):
    server, channel = limited_server
    server.read_memory("VmHWM")
    before = server.read_memory("VmRSS")
    call = channel.unary_unary(EXPLAIN).future(bytes(400 << 20), compression=grpc.Compression.Gzip)
    assert call.code().name == "RESOURCE_EXHAUSTED"
    assert server.read_memory("VmHWM") - before < 100e6


def test_calls_that_send_no_message_get_an_error_and_block_nobody(limited_server):
    server, channel = limited_server
    silent = channel.stream_unary(EXPLAIN)
    assert "no request message" in silent.future(iter([])).details()
    end = threading.Event()
    stalled = [silent.future(iter(end.wait, True)) for _ in range(20)]
    assert skerry.connect(server.address).predict("Hi").candidates
    wait_until(lambda: any(call.done() for call in stalled))
    end.set()
    assert {call.code().name for call in stalled} == {"RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"}


def test_text_is_segmented_in_one_pass_before_admission(model, monkeypatch):
    read = []

    def count_calls(segment):
        return lambda text: read.append(len(text)) or segment(text)

    for module, name in [(segments, "find_word_interior_offsets"), (sentences, "find_sentence_ends")]:
        monkeypatch.setattr(module, name, count_calls(getattr(module, name)))
    with pytest.raises(skerry.InvalidRequest, match="max_positions"):
        model.explain("." * 16_000, max_positions=1)
    assert read == [16_000]


def test_advice_does_not_tokenize_the_prompt_for_each_change(model, monkeypatch):
    calls, encode = [], model.backend.tokenizer.encode_prompt
    monkeypatch.setattr(model.backend.tokenizer, "encode_prompt", lambda *given: calls.append(1) or encode(*given))
    with pytest.raises(skerry.InvalidRequest, match="try one of"):
        model.explain(make_words(900), granularity="token", levels=True, resamples=2)
    assert len(calls) <= 4


def test_levels_merge_no_more_pairs_than_there_are(monkeypatch):
    merged, merge = [], archipelago.merge_islands
    monkeypatch.setattr(
        archipelago, "merge_islands", lambda count, pairs: merged.append(len(pairs)) or merge(count, pairs)
    )
    weights = 1.05 ** np.arange(128)
    result = skerry.explain_function(lambda masks: (masks @ weights) ** 2, 128, levels=True)
    assert result.levels[-1].top_k > 1000
    assert sum(merged) < 3 * 128 * 127 / 2


def test_a_deadline_reaches_the_stages_that_run_no_model(tiny, monkeypatch):
    call, encoded, encode = Call(cancel=threading.Event()), [], tiny.backend.tokenizer.encode_continuation

    def cancel_and_encode(*arguments):
        encoded.append(call.cancel.set())
        return encode(*arguments)

    monkeypatch.setattr(tiny.backend.tokenizer, "encode_continuation", cancel_and_encode)
    with pytest.raises(skerry.Cancelled):
        tiny.run_predict(parse_options(PredictRequest, {"text": "a", "targets": list(map(str, range(5000)))}), call)
    assert len(encoded) <= 2


def test_sigterm_ends_the_process_though_work_and_traces_would_go_on(tiny_directory):
    never_loads = """
import sys, threading
from skerry.cli.main import main
from skerry.convert import low_precision
low_precision._open_screen = lambda *arguments: threading.Event().wait()
sys.exit(main())
"""
    flags = "--model", tiny_directory, "--tracing", "--drain-delay-s", 0, "--drain-timeout-s", 1
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{unresponsive_collector.getsockname()[1]}"}
        with Server(*flags, env=env, program=("-c", never_loads)) as server:
            remote = skerry.connect(server.address)
            assert remote.predict("Hi").candidates
            with pytest.raises(skerry.Unavailable):
                remote.explain(make_words(20), screen=True, progress=lambda *_: server.process.terminate())
            assert server.wait_for_exit() == 0
