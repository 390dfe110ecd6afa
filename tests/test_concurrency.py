import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import skerry
from skerry.engine.encoder import EncoderModel
from support import assert_same, make_words, record_chunks


def test_results_do_not_depend_on_what_runs_beside_them(any_model):
    calls = [(any_model.explain, make_words(n)) for n in (3, 9, 12)] + [
        (any_model.predict, make_words(n)) for n in range(1, 30, 2)
    ]
    calls.append((any_model.predict, make_words(400)))
    alone = [method(text) for method, text in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        together = list(pool.map(lambda call: call[0](call[1]), calls))
    for left, right in zip(together, alone, strict=True):
        assert_same(left, right)


def test_progress_rises_to_its_total_and_may_call_the_model(model):
    reports = []

    def progress(done, total):
        reports.append((done, total))
        model.predict("Hi")

    model.explain(make_words(12), target=" a", progress=progress)
    assert len(reports) > 3
    assert reports == sorted(reports)
    assert reports[-1] == (806, 806)  # The tree, and three islands at most.


@pytest.mark.parametrize(
    "options",
    [
        {"granularity": "word"},
        {"granularity": "word", "screen": True},
        {"text": make_words(400)},
        {"text": make_words(400), "target": " a" * 32, "quick": True},
    ],
    ids=["exact", "screen", "focus", "quick"],
)
def test_a_cancel_stops_the_work_within_a_chunk(model, options, monkeypatch):
    cancel, chunk_counts, chunks = threading.Event(), [], record_chunks(model, monkeypatch)

    def progress(done, total):
        if done > 1000:
            chunk_counts.append(len(chunks))
            cancel.set()

    with pytest.raises(skerry.Cancelled):
        model.explain(**{"text": make_words(40)} | options, cancel=cancel, progress=progress)
    assert chunk_counts == [len(chunks)]
    assert model.backend.queue.get_backlog() == (0, 0)


def test_a_timeout_and_a_cancel(any_model):
    with pytest.raises(TimeoutError) as error:
        any_model.explain(make_words(60), granularity="word", timeout=0.2)
    assert isinstance(error.value, skerry.SkerryError)
    cancel = threading.Event()
    threading.Timer(0.2, cancel.set).start()
    with pytest.raises(skerry.Cancelled):
        any_model.explain(make_words(60), granularity="word", cancel=cancel)


def test_short_encoder_calls_share_passes_and_keep_their_results(classifier, monkeypatch):
    texts = [" ".join(["the", "cat", "sat", "on", "a", "mat"][start:end]) for start in range(3) for end in (4, 5, 6)]
    alone = [classifier.explain(text, top_k=0) for text in texts]
    batch_counts, encode = [], EncoderModel.encode_merged

    def encode_slowly(model, batches):
        batch_counts.append(len(batches))
        time.sleep(0.1)  # The other calls submit their batches meanwhile.
        return encode(model, batches)

    monkeypatch.setattr(EncoderModel, "encode_merged", encode_slowly)
    with ThreadPoolExecutor(len(texts)) as pool:
        together = list(pool.map(lambda text: classifier.explain(text, top_k=0), texts * 3))
    assert max(batch_counts) > 1
    for left, right in zip(together, alone * 3, strict=True):
        assert_same(left, right)
        assert left.usage.positions == right.usage.positions
