"""The HTTP frontend's routes, and the middleware that validates every request."""

import uuid
from functools import partial

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from skerry.call import Call
from skerry.errors import SkerryError
from skerry.serving.access import AccessPolicy
from skerry.serving.dispatcher import Dispatcher
from skerry.serving.status import STATUSES, MethodNotAllowed, RouteNotFound
from skerry.web import csrf, handlers, openapi, playground
from skerry.web.protocol import track_request
from skerry.web.responses import COMMON_HEADERS, build_error_response, build_json_response


def make_app(access: AccessPolicy, dispatcher: Dispatcher) -> web.Application:
    document = msgspec.json.encode(openapi.build_document(access.needs_key))
    instance_id = uuid.uuid4().hex  # The playground detects a restart by it.

    async def get_openapi_document(request: web.Request) -> web.Response:
        return build_json_response(document)

    async def get_health(request: web.Request) -> web.Response:
        status = 200 if dispatcher.phase == "serving" else 503
        response = build_json_response(msgspec.json.encode({"status": dispatcher.phase}), status)
        response.headers["Skerry-Instance"] = instance_id
        return response

    # These need no key, and return nothing that another origin could misuse.
    public_routes = [web.get("/health", get_health), *playground.build_routes()]
    protected_routes = [
        web.post("/v1/explain", partial(handlers.handle_explain, dispatcher)),
        web.post("/v1/predict", partial(handlers.handle_predict, dispatcher)),
        web.get("/v1/info", partial(handlers.handle_info, dispatcher)),
        web.get("/openapi.json", get_openapi_document),
        web.post("/playground/explain", partial(handlers.handle_explain, dispatcher, encode=playground.encode_result)),
    ]
    public_paths = {route.path for route in public_routes}

    @web.middleware
    async def validate_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _check_request(request, access, is_public=request.path in public_paths)
        except SkerryError as error:
            dispatcher.monitor.record_call(handlers.describe_request(request), STATUSES[type(error)], Call())
            return _build_rejection(request, error)
        try:
            return await handler(request)
        except SkerryError as error:
            return build_error_response(error)

    app = web.Application(middlewares=[track_request, validate_request])
    app.add_routes([*public_routes, *protected_routes])
    app.on_response_prepare.append(_add_headers)
    return app


def _check_request(request: web.Request, access: AccessPolicy, is_public: bool) -> None:
    """Raise if the request must not reach its handler. This does not read the body."""
    if access.is_local_only:
        csrf.check_host(request)
    if not is_public:
        csrf.check_origin(request)
    match request.match_info.http_exception:
        case web.HTTPMethodNotAllowed(allowed_methods=methods):
            raise MethodNotAllowed(f"this path allows only {' and '.join(sorted(methods))}")
        case web.HTTPNotFound():
            raise RouteNotFound("unknown path; /openapi.json lists the paths")
    if not is_public:
        access.check_key(request.headers.get(hdrs.AUTHORIZATION, ""))
    if request.method == hdrs.METH_POST:
        csrf.check_json(request)


def _build_rejection(request: web.Request, error: SkerryError) -> web.Response:
    response = build_error_response(error)
    if isinstance(http_error := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        response.headers[hdrs.ALLOW] = http_error.headers[hdrs.ALLOW]
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(COMMON_HEADERS)
