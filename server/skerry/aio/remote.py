"""`skerry.aio.connect`: an asyncio wrapper of `skerry.connect`.

It does not use `grpc.aio`, whose channels are bound to one event loop and call into it even after it has closed.
"""

import asyncio
from functools import partial

from skerry.aio.model import AsyncModel
from skerry.call import Call
from skerry.requests import ExplainRequest, PredictRequest, Request
from skerry.results import Explanation, Info, Prediction
from skerry.rpc import client, wire
from skerry.rpc.credentials import FileName
from skerry.settings import DEFAULT_ADDRESS
from skerry.threads import await_call


def connect(
    address: str = DEFAULT_ADDRESS,
    api_key: str | None = None,
    *,
    tls: bool = False,
    tls_ca: FileName | None = None,
    tls_cert: FileName | None = None,
    tls_key: FileName | None = None,
) -> AsyncModel:
    """Return an asyncio client, with the options of `skerry.connect`. This needs no running event loop."""
    model = client.connect(address, api_key, tls=tls, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)
    return AsyncRemoteModel(model)


class AsyncRemoteModel(AsyncModel):
    def __init__(self, model: client.RemoteModel) -> None:
        self._model = model

    async def info(self) -> Info:
        return await self._call_method("Info", None, Call(client.INFO_TIMEOUT_S), Info)

    async def run_explain(self, request: ExplainRequest, call: Call) -> Explanation:
        return await self._call_method("Explain", request, call, Explanation)

    async def run_predict(self, request: PredictRequest, call: Call) -> Prediction:
        return await self._call_method("Predict", request, call, Prediction)

    async def close(self) -> None:
        await asyncio.to_thread(self._model.close)

    async def _call_method[T](self, method: str, request: Request | None, call: Call, result_type: type[T]) -> T:
        response = await await_call(partial(self._model.start_call, method, request, call), call)
        return wire.to_result(result_type, response)
