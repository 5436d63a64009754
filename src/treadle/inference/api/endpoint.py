"""The HTTP server. It checks keys and sizes, and hands each request to the function that belongs to its key."""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from treadle import notices
from treadle.data.formats.messages import Message
from treadle.errors import InputError, TreadleError
from treadle.inference.api.anthropic_messages import AnthropicMessages
from treadle.inference.api.chat import Answer, ApiError, ChatRequest
from treadle.inference.api.chat_completions import ChatCompletions
from treadle.inference.api.exchange import Exchange, Json, ServerSentEvent
from treadle.inference.api.responses import Responses
from treadle.threads import in_thread

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20  # of a request's body
_BACKLOG = 4096
_CLIENT_HAS_LEFT = 499  # This is nginx's status for it. Nobody is there to read it.
_APIS: dict[str, type[Exchange]] = {
    "/chat/completions": ChatCompletions,
    "/responses": Responses,
    "/messages": AnthropicMessages,
}
_ROOTS = ("/v1", "/v1/v1", "")  # Anthropic's client adds /v1 to the address that it is given.


class Endpoint:
    """Listens from now until `close`, on a thread of its own.

    `answer_for_key` returns the function that answers a key's requests, or None if the key is not valid. An answer
    that is being streamed is cancelled when its client leaves. With `cancels_abandoned`, every answer is.
    """

    def __init__(
        self,
        host: str,
        port: int,
        answer_for_key: Callable[[str], Answer | None],
        model: str,
        *,
        cancels_abandoned: bool = False,
    ) -> None:
        self._answer_for_key = answer_for_key
        self._model = model
        self._cancels_abandoned = cancels_abandoned
        self._socket = _listen(host, port)
        self.url = _url(host, port=self._socket.getsockname()[1])
        config = uvicorn.Config(
            Starlette(routes=self._routes(), exception_handlers={HTTPException: _unknown_route}),
            log_config=None,
            log_level="critical",
            lifespan="off",
            ws="none",
            # A client reuses a connection after a long tool call, and would fail if that were closing just then.
            timeout_keep_alive=3600,
            timeout_graceful_shutdown=1,
            backlog=_BACKLOG,
        )
        self._server = uvicorn.Server(config)
        _, self._thread = in_thread(lambda: asyncio.run(self._server.serve([self._socket])))

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
        self._socket.close()

    def _routes(self) -> list[Route]:
        routes = [Route("/v1/models", self._list_models)]
        for root in _ROOTS:
            for path, api in _APIS.items():
                routes.append(Route(root + path, partial(self._chat, api), methods=["POST"]))
        return routes

    def _authorise(self, request: Request) -> Answer:
        anthropic_key = request.headers.get("x-api-key", "")
        _, _, bearer_key = request.headers.get("authorization", "").partition(" ")
        for key in (anthropic_key, bearer_key):
            if answer := self._answer_for_key(key):
                return answer
        raise ApiError("The API key is missing, wrong or has expired.", 401, "invalid_api_key")

    async def _list_models(self, request: Request) -> Response:
        try:
            self._authorise(request)
        except ApiError as error:
            return _refusal(ChatCompletions, error)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "treadle"}
        return _json({"object": "list", "data": [model]})

    async def _chat(self, api: type[Exchange], request: Request) -> Response:
        try:
            answer = self._authorise(request)
            body = await _read_body(request)
            responding = _respond(api(body), answer, stream=bool(body.get("stream")))
            if self._cancels_abandoned:
                return await _unless_client_leaves(request, responding)
            return await responding
        except Exception as error:
            return _refusal(api, _as_api_error(error))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise InputError(f"Nothing can listen at {host}, port {port}: {error}. Choose another.") from None


def _url(host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


async def _read_body(request: Request) -> Json:
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MAX_BODY_BYTES:
            raise ApiError(f"The request is larger than {MAX_BODY_BYTES // 2**20} MB.", 413)
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise ApiError("The request's body is not a JSON object.")
    return body


async def _respond(exchange: Exchange, answer: Answer, *, stream: bool) -> Response:
    chat = exchange.request()
    for name in chat.ignored:
        notices.warn(f"request's {name}", f"A request sets `{name}`, which this endpoint does not honour.")
    if not stream:
        return _json(exchange.answer(await answer(chat, None)))
    events = _events(exchange, chat, answer)
    first = await anext(events)  # The response starts only now, so that a refusal still gets its status.
    return StreamingResponse(_event_stream(first, events, type(exchange)), media_type="text/event-stream")


async def _unless_client_leaves(request: Request, responding: Coroutine[Any, Any, Response]) -> Response:
    """Return the response, or cancel its making if the connection closes first. The body must have been read."""
    response = asyncio.create_task(responding)
    disconnect = asyncio.create_task(_wait_for_disconnect(request))
    try:
        await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if response.done():
            return response.result()
        return Response(status_code=_CLIENT_HAS_LEFT)
    finally:
        response.cancel()
        disconnect.cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            return


async def _events(exchange: Exchange, chat: ChatRequest, answer: Answer) -> AsyncIterator[ServerSentEvent]:
    loop = asyncio.get_running_loop()
    updates = asyncio.Queue[tuple[int, Message] | None]()

    def on_text(choice: int, message: Message) -> None:
        loop.call_soon_threadsafe(updates.put_nowait, (choice, message))

    answering = asyncio.ensure_future(answer(chat, on_text))
    answering.add_done_callback(lambda _: updates.put_nowait(None))
    try:
        while update := await updates.get():
            for event in exchange.partial_events(*update):
                yield event
        for event in exchange.final_events(answering.result()):
            yield event
    finally:
        answering.cancel()


async def _event_stream(
    first: ServerSentEvent, rest: AsyncIterator[ServerSentEvent], api: type[Exchange]
) -> AsyncIterator[str]:
    yield first.as_text()
    try:
        async for event in rest:
            yield event.as_text()
    except Exception as error:
        yield ServerSentEvent("error", api.error(_as_api_error(error))).as_text()


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(str(error), 400)
    # A traceback shows the server's files, so only the log gets more than the first line.
    summary, _, details = str(error).partition("\n")
    if details or not isinstance(error, TreadleError):
        logger.error("A request has failed.", exc_info=error)
    return ApiError(summary, 500)


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, {"x-should-retry": "false"}, media_type="application/json")


def _refusal(api: type[Exchange], error: ApiError) -> Response:
    return _json(api.error(error), error.status)


def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    known = ", ".join(f"/v1{path}" for path in _APIS)
    return _refusal(ChatCompletions, ApiError(f"There is no such route. POST to one of {known}.", error.status_code))
