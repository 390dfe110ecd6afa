"""`skerry.aio.load`: a model in this process, whose calls run in threads and are awaited."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from os import PathLike
from typing import Any, Unpack

from skerry.aio.model import AsyncModel
from skerry.call import Call
from skerry.install import require_core
from skerry.keywords import LoadOptions
from skerry.model import Model
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation, Info, Prediction
from skerry.settings import DEFAULT_MODEL
from skerry.threads import await_call


async def load(model: str | PathLike[str] = DEFAULT_MODEL, **settings: Unpack[LoadOptions]) -> AsyncModel:
    """Load a model as `skerry.load` does, without blocking the event loop."""

    def import_and_load() -> Model:
        require_core("skerry.aio.load")
        from skerry.explainer import local

        return local.load(model, **settings)

    return AsyncLocalModel(await asyncio.to_thread(import_and_load))


class AsyncLocalModel(AsyncModel):
    def __init__(self, model: Model) -> None:
        self.model = model

    async def info(self) -> Info:
        return self.model.info()

    async def run_explain(self, request: ExplainRequest, call: Call) -> Explanation:
        return await await_call(partial(_run_in_new_thread, self.model.run_explain, request, call), call)

    async def run_predict(self, request: PredictRequest, call: Call) -> Prediction:
        return await await_call(partial(_run_in_new_thread, self.model.run_predict, request, call), call)

    async def close(self) -> None:
        await asyncio.to_thread(self.model.close)


def _run_in_new_thread[T](function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run `function` in a new thread. In a pool, a short call could wait for a thread, outside the job queue."""
    executor = ThreadPoolExecutor(1, "skerry-call")
    future = executor.submit(function, *arguments)
    executor.shutdown(wait=False)
    return future
