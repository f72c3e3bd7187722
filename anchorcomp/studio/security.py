"""Restricts the studio to whoever has its printed address, and to the routes that its page uses.

The access token is the first segment of every path. A cookie would not do: browsers send cookies to every
port of a host, including those of other accounts' servers.
"""

import ipaddress
import re
import secrets
import socket
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from anchorcomp.utils.errors import UserError, require

MAX_REQUEST_MEGABYTES = 100  # enough for any reference photo
# Gradio's other routes serve local files and fetch URLs.
_ALLOWED_PATHS = re.compile(
    r"/(|adapter|batches|controls|references(/\w+)?|cancellations/\w+|(page|images|controls)/[\w.-]+"
    r"|gradio_api/call/generate(/\w+)?)"
)
_STARTUP_PATH = "/gradio_api/startup-events"


class RequestFilter:
    """Checks each request before any of Gradio's middleware, and removes the token from its path."""

    def __init__(self, host: str) -> None:
        self.token = secrets.token_urlsafe(24)
        self.is_starting = True  # Gradio starts its queue with a request to `_STARTUP_PATH`, without a token
        self._is_loopback = is_loopback(host)

    async def __call__(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "lifespan" or (self.is_starting and scope["path"] == _STARTUP_PATH):
            await app(scope, receive, send)
        else:
            token, separator, rest = scope["path"].removeprefix("/").partition("/")
            path = separator + rest
            handler = self._intercept_request(Request(scope), token, path) or app
            await handler({**scope, "path": path, "raw_path": path.encode()}, receive, send)

    def _intercept_request(self, request: Request, token: str, path: str) -> Response | None:
        """Return the response to a request that must not reach the application."""
        if not secrets.compare_digest(token.encode(), self.token.encode()):
            return _create_error(HTTPStatus.UNAUTHORIZED, "Open the whole address that the studio printed.")
        if not path:  # the page's relative URLs need the trailing slash
            return RedirectResponse(f"/{self.token}/")
        if not _ALLOWED_PATHS.fullmatch(path):
            return _create_error(HTTPStatus.NOT_FOUND, "The studio has no such page.")
        headers, url = request.headers, request.url
        is_cross_origin = "origin" in headers and headers["origin"].partition("://")[2] != url.netloc
        if is_cross_origin or (self._is_loopback and not is_loopback(url.hostname or "")):
            return _create_error(HTTPStatus.FORBIDDEN, "The studio refuses requests from other origins.")
        if "transfer-encoding" in headers:
            return _create_error(HTTPStatus.LENGTH_REQUIRED, "A request must have a Content-Length header.")
        if int(headers.get("content-length", 0)) > MAX_REQUEST_MEGABYTES * 10**6:
            return _create_error(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The request is larger than {MAX_REQUEST_MEGABYTES} MB."
            )
        return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_address(host: str, port: int | None) -> None:
    """Raise UserError if no server can listen on `host` and `port`."""
    require(bool(host), "--host is empty. Omit it to listen on this machine only.")
    try:
        socket.create_server((host, port or 0)).close()
    except OSError as error:
        address = f"{host}:{port}" if port else host
        raise UserError(
            f"Cannot listen on {address}: {error.strerror}. Choose another --port or --host."
        ) from error


async def check_request_body(request: Request) -> None:
    """Require a string as the argument of `generate`. Gradio would download a file object given there."""
    if request.url.path.endswith("/call/generate"):
        try:
            (form,) = (await request.json())["data"]
        except (ValueError, LookupError, TypeError):
            form = None
        require(isinstance(form, str), 'The request body must be {"data": [STRING]}.')


def _create_error(status: HTTPStatus, message: str) -> Response:
    return JSONResponse({"error": message}, status)
