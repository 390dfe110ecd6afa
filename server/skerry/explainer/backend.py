"""The components of a loaded model, which all of its calls share."""

import math
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

from joblib import cpu_count

from skerry.call import Call
from skerry.contract import NO_NOISE, BatchExecutor, LanguageModel, ScoredTokens
from skerry.convert.low_precision import Int8Loader, open_int8
from skerry.convert.runnable import load_runtime_body
from skerry.engine.cache import StateCache
from skerry.engine.device import load_runner, warm_up
from skerry.engine.evaluation import InlineExecutor
from skerry.engine.factory import AnyRunner, create_model
from skerry.explainer.parse import Parser
from skerry.explainer.parse_labels import LabelParser
from skerry.explainer.parse_text import TextParser
from skerry.models.identity import compute_revision
from skerry.models.manifest import TOKENIZER, ModelFiles
from skerry.results import Candidate, Info, Usage
from skerry.scheduling.jobs import RequestQueue
from skerry.scheduling.loop import ENGINE_LOOPS
from skerry.settings import DEFAULT_MAX_POSITIONS, Settings
from skerry.text.tokenizer import Tokenizer

_MB = 1 << 20

_backends: weakref.WeakSet[Backend] = weakref.WeakSet()


def _reset_after_fork() -> None:
    for backend in _backends:
        backend._reset_process_state()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


class Backend:
    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        threads = settings.threads or cpu_count(only_physical_cores=True)  # Unlike onnxruntime, it reads the cgroup.
        with ThreadPoolExecutor(1) as pool:
            verified = pool.submit(files.verify_digests)
            try:
                self.tokenizer = Tokenizer(files.paths[TOKENIZER])
                if settings.precision == "int8":
                    self.runner, self._noise = open_int8(files, verified.result(), threads)
                else:
                    self.runner = load_runner(files, load_runtime_body(files), settings.device, threads)
                    self._noise = NO_NOISE
            finally:
                digests = verified.result()  # A wrong checksum is the better explanation of any other failure.

        context, classifier = files.layout.context_tokens, files.classifier
        parser_arguments = self.tokenizer, files.layout.vocab_size, context, files.generation
        self.parser: Parser = (
            LabelParser(*parser_arguments, classifier) if classifier else TextParser(*parser_arguments)
        )
        self.settings, self._create_int8_loader = settings, partial(Int8Loader, files, digests, threads)
        self._int8, self._is_shared_by_forks = self._create_int8_loader(), threads == 1
        self._reset_process_state()
        self.info = Info(
            model=files.name,
            revision=compute_revision(files, digests),
            device=self.runner.device,
            version=version("skerry"),
            context_tokens=context,
            default_max_positions=min(settings.max_positions or DEFAULT_MAX_POSITIONS, settings.position_limit),
            position_limit=settings.position_limit,
            precision=settings.precision,
            task="classify" if classifier else "generate",
            labels=classifier.labels if classifier else (),
            head=classifier.head if classifier else None,
            has_chat_template=bool(files.generation and files.generation.chat_template),
        )
        _backends.add(self)
        self._runners = (
            {self.runner, self.get_sketch_runner(InlineExecutor())} if settings.prepare_screen else {self.runner}
        )

    def warm_up(self) -> None:
        for runner in self._runners:
            warm_up(runner, self.info.context_tokens)

    def get_sketch_runner(self, executor: BatchExecutor) -> AnyRunner:
        """Return the runner for the screen's sketches: on a CPU, the int8 one. The first use may take seconds."""
        if not self.runner.screens_in_int8:
            return self.runner
        int8 = self._int8
        int8.start()
        executor.call.wait_until(lambda: int8.is_finished)
        return int8.runner or self.runner

    def close(self) -> None:
        """Free the runners. A running call fails at its next chunk."""
        self.runner.close()
        self._int8.close()

    def _reset_process_state(self) -> None:
        """Create the components that have locks or threads, which a forked child cannot inherit."""
        settings = self.settings
        has_cache = settings.cache_mb and self.runner.is_batch_invariant
        cache = StateCache(settings.cache_mb * _MB) if has_cache else None
        one_context = create_model(self.runner).estimate_kv_bytes(self.parser.context_tokens)
        kv_budget = (settings.kv_budget_mb or 0) * _MB or max(1024 * _MB, one_context)
        self.model: LanguageModel = create_model(self.runner, self.get_sketch_runner, cache, self._noise, kv_budget)
        submit = ENGINE_LOOPS[self.runner.device].submit
        self.queue = RequestQueue(submit, kv_budget, settings.max_queued_positions, settings.max_queued_requests)
        if not (self._int8.is_finished and self._is_shared_by_forks):
            self._int8 = self._create_int8_loader()

    def describe_candidate(self, scored: ScoredTokens, numbered: bool = True) -> Candidate:
        """With `numbered`, a single token gets a text that round-trips as a target."""
        text = (
            self.parser.outputs.format_tokens(scored.tokens) if numbered else self.parser.outputs.decode(scored.tokens)
        )
        return Candidate(text, scored.tokens, scored.log_prob, math.exp(scored.log_prob), scored.logit)

    def get_usage(self, call: Call) -> Usage:
        queue_ms, compute_ms = call.queue_s * 1e3, (call.get_elapsed_s() - call.queue_s) * 1e3
        info = self.info
        work = call.masks, call.positions, queue_ms, compute_ms
        return Usage(call.request_id, info.model, info.revision, *work, info.precision)
