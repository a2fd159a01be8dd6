"""Write a call's response, so that every route reports a failure in the same way.

vLLM starts a stream's 200 before the engine has seen the request, and each route reports a later
failure in its own way, or not at all. So the ending is written here: the true status if nothing
has been sent, else an error event.
"""

from contextlib import ExitStack
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from ascend_serving.server.auth.audience import route_path
from ascend_serving.server.call import Call
from ascend_serving.server.failures import ANTHROPIC, INTERNAL, Failure, from_event, from_response


class Reply:
    def __init__(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        self._call, self._scope, self._receive, self._send = call, scope, receive, send
        self._path = route_path(scope)
        self._hold = ExitStack()
        self._start: Message = {}
        self._has_started = self._has_ended = False

    async def by(self, app: ASGIApp) -> None:
        call = self._call
        with self._hold:
            self._hold.enter_context(call.held())
            try:
                await app(self._scope, self._listen, self._send if call.is_socket else self._pass)
            except Failure as failure:
                call.fail(failure)
            except ClientDisconnect:
                return
            except Exception:
                if call.failure is None:
                    call.fail(Failure(*INTERNAL))
                    raise
            finally:
                if call.failure and not (self._has_ended or call.has_left):
                    await self._tell(call.failure)

    async def _listen(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._call.leave()
        return message

    async def _pass(self, message: Message) -> None:
        """Holds a response's start back for its first bytes. Passes nothing after a failure."""
        if message["type"] == "http.response.start":
            self._start = message
            return
        if self._start["status"] >= HTTPStatus.BAD_REQUEST and self._path in ANTHROPIC:
            self._call.fail(from_response(self._start["status"], message["body"]))
        elif failure := from_event(message.get("body", b"")):
            self._call.fail(failure)
        if self._call.failure is None:
            await self._write(message)

    async def _write(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        self._call.answer(self._start["status"])
        self._has_ended = not message.get("more_body")
        if self._has_ended:
            self._hold.close()  # so that the headers, and the client's next call, find it settled
        if not self._has_started:
            self._has_started = True
            if self._call.meter:
                MutableHeaders(scope=self._start).update(self._call.meter.headers())
            await self._send(self._start)
        await self._send(message)

    async def _tell(self, failure: Failure) -> None:
        if self._call.is_socket:
            await WebSocketClose()(self._scope, self._receive, self._send)
        elif not self._has_started:
            await failure.response(self._path)(self._scope, self._receive, self._write)
        elif "event-stream" in Headers(raw=self._start["headers"]).get("content-type", ""):
            await self._write({"type": "http.response.body", "body": failure.event(self._path)})
