"""Timeouts and a limit on connections. Uvicorn's own timeout starts only after a first response."""

import asyncio
import sys
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 10
RESPONSE_TIMEOUT_SECONDS = 60
MAX_CONNECTIONS = 1_000
MAX_HEADER_BYTES = 128 << 10


def get_connection_limit() -> int:
    """Return `MAX_CONNECTIONS`, or less if reloads would otherwise run out of file descriptors."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptor_limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, descriptor_limit * 3 // 4)


class LimitedHttpProtocol(HttpToolsProtocol):
    """Closes stalled connections. At the connection limit, the longest-stalled one is evicted."""

    _timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # None unless headers are being parsed
    _waiting_since = 0.0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer(HEADER_TIMEOUT_SECONDS)
        if len(self.connections) > get_connection_limit():
            connections = cast(set[LimitedHttpProtocol], self.connections)
            idle_connections = filter(LimitedHttpProtocol._is_waiting_for_client, connections)
            oldest = min(
                idle_connections, key=lambda connection: (connection._waiting_since, connection is self)
            )
            connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers exceed {MAX_HEADER_BYTES >> 10} kB.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if not self.transport.get_write_buffer_size():
            self._cancel_timer()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if self.transport.get_write_buffer_size():
            self._start_timer(RESPONSE_TIMEOUT_SECONDS)
        elif self.pipeline:
            self._cancel_timer()
        else:
            self._start_timer(HEADER_TIMEOUT_SECONDS)
        super().on_response_complete()

    def _is_waiting_for_client(self) -> bool:
        return self._timer is not None or self.cycle is None or self.cycle.more_body

    def _start_timer(self, timeout_seconds: float) -> None:
        self._cancel_timer()
        self._waiting_since = self.loop.time()
        self._timer = self.loop.call_later(timeout_seconds, self.transport.abort)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
