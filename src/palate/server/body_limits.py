"""Limits on request bodies: their size, their transfer time, and their total memory."""

import asyncio
from contextlib import nullcontext

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from palate.server.request_schemas import MAX_BODY_BYTES
from palate.server.responses import BODY_TOO_LARGE_MESSAGE, ApiError

BODY_TIMEOUT_SECONDS = 60
MAX_BUFFERED_BYTES = 64 << 20
SMALL_BODY_BYTES = 64 << 10


class BodyLimitMiddleware:
    """Buffers each body, and then runs large requests one at a time.

    Parsing takes about 30 times a body's size. Buffering first keeps a slow client from holding the lock.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._buffered_bytes = 0
        self._large_request_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # /health needs no token, so it must not be able to fill the buffer.
        if scope["type"] != "http" or scope["method"] != "POST" or scope["path"].endswith("/health"):
            return await self.app(scope, receive, send)
        chunks: list[bytes] = []
        try:
            await self._read_body(Request(scope, receive), chunks)
            await self._call_app(scope, receive, send, chunks)
        except ApiError as error:
            await error.to_response()(scope, receive, send)
        finally:
            self._buffered_bytes -= sum(map(len, chunks))

    async def _read_body(self, request: Request, chunks: list[bytes]) -> None:
        body_bytes = 0
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    body_bytes += len(chunk)
                    self._buffered_bytes += len(chunk)
                    if body_bytes > MAX_BODY_BYTES:
                        raise ApiError(413, "body", BODY_TOO_LARGE_MESSAGE)
                    if body_bytes > SMALL_BODY_BYTES and self._buffered_bytes > MAX_BUFFERED_BYTES:
                        message = "Too many large requests are in progress. Retry shortly."
                        raise ApiError(503, "body", message, {"Retry-After": "1"})
        except TimeoutError:
            message = f"The body was not received within {BODY_TIMEOUT_SECONDS} seconds."
            raise ApiError(408, "body", message) from None

    async def _call_app(self, scope: Scope, receive: Receive, send: Send, chunks: list[bytes]) -> None:
        is_complete = False

        async def receive_buffered_body() -> Message:
            nonlocal is_complete
            if is_complete:
                return await receive()
            is_complete = True
            return {"type": "http.request", "body": b"".join(chunks)}

        # An import of any size may be an archive that decompresses to much more.
        is_large = sum(map(len, chunks)) > SMALL_BODY_BYTES or scope["path"].endswith("/import")
        async with self._large_request_lock if is_large else nullcontext():
            await self.app(scope, receive_buffered_body, send)
