"""A timeout for request headers. uvicorn has only a keep-alive timeout, which any received byte cancels."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def create_protocol_class(timeout_seconds: float) -> type[H11Protocol]:
    """Drop a connection that has no request in progress `timeout_seconds` after it opened or got a response."""

    class TimeoutProtocol(H11Protocol):
        _header_timer: asyncio.TimerHandle

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_header_timer()

        def on_response_complete(self) -> None:
            self._header_timer.cancel()
            if self in self.connections:  # the client may have disconnected before the response
                self._start_header_timer()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._header_timer.cancel()
            super().connection_lost(exc)

        def _start_header_timer(self) -> None:
            self._header_timer = self.loop.call_later(timeout_seconds, self._abort_if_stalled)

        def _abort_if_stalled(self) -> None:
            if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
                self.transport.abort()

    return TimeoutProtocol
