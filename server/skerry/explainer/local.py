"""`skerry.load`, and the model in this process that it returns."""

from os import PathLike
from typing import Unpack

from skerry.call import Call
from skerry.convert.locate import locate_model
from skerry.errors import Unavailable
from skerry.explainer.backend import Backend
from skerry.explainer.explain import explain
from skerry.explainer.predict import predict
from skerry.keywords import LoadOptions
from skerry.model import Model
from skerry.models.memory import release_free_memory, trim_heap
from skerry.options import parse_options
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation, Info, Prediction
from skerry.settings import DEFAULT_MODEL, Settings


class LocalModel(Model):
    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend

    @property
    def backend(self) -> Backend:
        if (backend := self._backend) is None:
            raise Unavailable("the model has been closed")
        return backend

    def info(self) -> Info:
        return self.backend.info

    def run_explain(self, request: ExplainRequest, call: Call) -> Explanation:
        try:
            return explain(self.backend, request, call)
        finally:
            call.is_finished = True  # An interrupt can skip the job's `__exit__`, but not this assignment.

    def run_predict(self, request: PredictRequest, call: Call) -> Prediction:
        try:
            return predict(self.backend, request, call)
        finally:
            call.is_finished = True

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()
            del backend
            release_free_memory()


def load(model: str | PathLike[str] = DEFAULT_MODEL, **settings: Unpack[LoadOptions]) -> LocalModel:
    """Load a model into this process.

    Args:
        model: An alias such as "gpt2", a hub id or a directory.
        device: Where it runs. Default: "auto", a GPU if one works.
        precision: "float32", the default, or "int8", which is smaller, faster and less exact, and runs on the CPU.
        threads: Default: the physical cores that this process may use.
        max_positions: The most that "auto" granularity spends on one sample, unless a request says otherwise.
            Default: 16,000, and more for a long prompt's focus.
        position_limit: Costlier requests are rejected. Default: 200,000.
        cache_mb: Memory for work kept under a `cache_scope`; 0 turns the cache off. Default: 256.
        kv_budget_mb: Memory for running requests' KV caches. Default: 1,024, or one full context.
        max_queued_positions: Queued work past which a call raises `Overloaded`. Default: no limit.
        max_queued_requests: The same, in calls.
        prepare_screen: Load the screen's low-precision model now, not at the first screened request.
    """
    chosen = parse_options(Settings, settings)
    backend = Backend(locate_model(model), chosen)
    trim_heap()  # onnxruntime has packed the weights, and freed its first copies of them.
    return LocalModel(backend)
