"""Host validation, authentication and security headers.

A model reveals what its users rated, so a server that other computers can reach requires a token.
"""

import base64
import hmac
import logging
import os
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Self

from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from palate.exceptions import InvalidParameterError
from palate.server.request_schemas import MAX_BODY_BYTES
from palate.server.responses import BODY_TOO_LARGE_MESSAGE, ApiError, NoteCollector, format_json_field
from palate.server.sign_in_page import SIGN_IN_PAGE
from palate.utils.options import format_command_flag, format_option, use_option_formatter
from palate.utils.progress import use_reporter

logger = logging.getLogger("palate.server")

_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d*)?")
_PROXY_HEADERS = {b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"}
_SECURITY_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; base-uri 'none'; frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
_CHALLENGE_HEADERS = {
    "WWW-Authenticate": 'Basic realm="Palate: any name, and the token as password", charset="UTF-8"'
}


@dataclass(frozen=True)
class AccessPolicy:
    """The Host headers and credentials that the server accepts."""

    allowed_hostnames: frozenset[str]
    allows_any_ip_address: bool
    token: bytes = field(repr=False)  # Empty if authentication is disabled.

    @classmethod
    def from_options(cls, host: str, allow_host: str | Iterable[str]) -> Self:
        """Build the policy for the keywords of `serve` and the environment variable `PALATE_TOKEN`."""
        extra_hostnames = set()
        for value in [allow_host] if isinstance(allow_host, str) else allow_host:
            hostname = _parse_hostname(value)
            if hostname is None:
                raise InvalidParameterError(
                    "allow_host",
                    f"{format_option('allow_host')} takes a name such as films.example.org, not {value!r}.",
                )
            extra_hostnames.add(hostname)
        token = os.fsencode(os.environ.get("PALATE_TOKEN", "").strip())
        is_public = not _is_loopback(host.lower())
        if not token and (is_public or extra_hostnames):
            parameter = "host" if is_public else "allow_host"
            option = format_option(parameter, host if is_public else None)
            raise InvalidParameterError(
                parameter,
                f"{option} allows access from other computers, and a model reveals what its users rated. "
                "Set PALATE_TOKEN to a long secret, which clients must then send.",
            )
        return cls(frozenset({*extra_hostnames, host.lower()}), is_public, token)

    def accepts_host(self, header: str) -> bool:
        """Check the Host header against DNS rebinding, by which another site could read the responses."""
        hostname = _parse_hostname(header)
        if hostname is None:
            return False
        if hostname in self.allowed_hostnames or _is_loopback(hostname):
            return True
        return self.allows_any_ip_address and _parse_ip_address(hostname) is not None

    def accepts_credentials(self, header: bytes) -> bool:
        """Check the Authorization header: a bearer token or, from a browser, a Basic password."""
        scheme, _, credentials = header.partition(b" ")
        if scheme.lower() == b"bearer":
            return hmac.compare_digest(credentials.strip(), self.token)
        if scheme.lower() != b"basic":
            return False
        try:
            _, _, password = base64.b64decode(credentials).partition(b":")
        except ValueError:
            return False
        return hmac.compare_digest(password, self.token)


class SecurityMiddleware:
    """Enforces an `AccessPolicy`, adds security headers, and keeps request data out of the log."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self.app = app
        self.policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        try:
            rejection = self._validate_request(scope)
            handler = self.app if rejection is None else rejection
            # Worker threads inherit both. The collector discards the notes of a route that returns none.
            with use_option_formatter(format_json_field), use_reporter(NoteCollector()):
                await handler(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            # The exception's message is omitted, since it may quote a user's ratings.
            stack_trace = "".join(traceback.format_tb(error.__traceback__))
            logger.error("A request failed with %s:\n%s", type(error).__name__, stack_trace)
            response = ApiError(500, "server", "Internal error in Palate. See its log.").to_response()
            await response(scope, receive, send_with_headers)

    def _validate_request(self, scope: Scope) -> Response | None:
        """Return the error response for a rejected request, or None for an accepted one."""
        headers = dict(scope["headers"])
        policy = self.policy
        if not policy.accepts_host(headers.get(b"host", b"").decode("latin-1")):
            flag = format_command_flag("allow_host", "NAME")
            message = f"This hostname is not allowed. To allow it, start the server with {flag}."
            return ApiError(400, "Host", message).to_response()
        if scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return None
        if policy.token and not policy.accepts_credentials(headers.get(b"authorization", b"")):
            if b"text/html" in headers.get(b"accept", b""):
                return HTMLResponse(SIGN_IN_PAGE, 401, _CHALLENGE_HEADERS)
            message = "Send `Bearer`, a space, and the token."
            return ApiError(401, "Authorization", message, _CHALLENGE_HEADERS).to_response()
        if not policy.token and not _PROXY_HEADERS.isdisjoint(headers):
            message = "Behind a proxy, start the server with PALATE_TOKEN set."
            return ApiError(400, "Forwarded", message).to_response()
        content_length = headers.get(b"content-length", b"")
        if content_length.isdigit() and int(content_length) > MAX_BODY_BYTES:
            return ApiError(413, "body", BODY_TOO_LARGE_MESSAGE).to_response()
        return None


def _parse_hostname(host: str) -> str | None:
    """Return `host` in lower case, without its port or IPv6 brackets, or None if it is malformed."""
    match = _HOST_PATTERN.fullmatch(host.lower())
    if match is None:
        return None
    return match[1] or match[2]


def _parse_ip_address(hostname: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(hostname)
    except ValueError:
        return None


def _is_loopback(hostname: str) -> bool:
    if hostname in ("localhost", "127.0.0.1"):
        return True
    address = _parse_ip_address(hostname)
    return address is not None and address.is_loopback
