"""The asyncio counterpart of `skerry.Model`."""

from abc import ABC, abstractmethod
from typing import Self, Unpack

from skerry.call import Call, Partial, Progress
from skerry.keywords import ExplainOptions, PredictOptions
from skerry.options import parse_options
from skerry.requests import ExplainRequest, PredictRequest
from skerry.results import Explanation, Info, Prediction


class AsyncModel(ABC):
    """A model for asyncio, from `skerry.aio.load` or `skerry.aio.connect`. Any number of tasks may share it."""

    async def explain(
        self,
        text: str | None = None,
        *,
        timeout: float | None = None,
        progress: Progress | None = None,
        partial: Partial | None = None,
        **options: Unpack[ExplainOptions],
    ) -> Explanation:
        """Explain a target, with the options of `skerry.Model.explain`.

        `progress` and `partial` run on the event loop, and may be coroutine functions.
        """
        request = parse_options(ExplainRequest, {"text": text, **options})
        return await self.run_explain(request, Call(timeout, progress=progress, partial=partial))

    async def predict(
        self, text: str | None = None, *, timeout: float | None = None, **options: Unpack[PredictOptions]
    ) -> Prediction:
        """List the likeliest next tokens and score continuations, with the options of `skerry.Model.predict`."""
        return await self.run_predict(parse_options(PredictRequest, {"text": text, **options}), Call(timeout))

    @abstractmethod
    async def info(self) -> Info:
        """Return the model's name, the device in use, and the limits."""

    @abstractmethod
    async def run_explain(self, request: ExplainRequest, call: Call) -> Explanation: ...

    @abstractmethod
    async def run_predict(self, request: PredictRequest, call: Call) -> Prediction: ...

    @abstractmethod
    async def close(self) -> None:
        """Free the model, or close the connection."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
