"""The studio's routes. Gradio queues the generation requests and streams their progress."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Depends, Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from anchorcomp.studio.security import MAX_REQUEST_MEGABYTES, RequestFilter, check_request_body
from anchorcomp.studio.session import StudioSession
from anchorcomp.utils.errors import UserError

_PAGE_DIRECTORY = Path(__file__).with_name("templates")
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",  # the address holds the token
}


@contextmanager
def serve_studio(session: StudioSession, host: str, port: int | None) -> Iterator[str]:
    """Serve `session` on `host` and `port`, and yield the page's address, which includes the token."""
    _configure_gradio(host, session.directory / "gradio")
    app = import_module("gradio").Server(dependencies=[Depends(check_request_body)])
    _add_routes(app, session)
    request_filter, build_middleware_stack = RequestFilter(host), app.build_middleware_stack
    # `add_middleware` would put the filter inside the middleware that `launch` adds.
    app.build_middleware_stack = lambda: partial(request_filter, build_middleware_stack())
    _, url, _ = app.launch(
        server_name=host,
        server_port=port,
        share=False,
        run_history=False,
        quiet=True,
        prevent_thread_lock=True,
    )
    request_filter.is_starting = False
    try:
        yield f"{url}{request_filter.token}/"
    finally:
        session.close()
        app.get_blocks().close(verbose=False)


def _add_routes(app: Any, session: StudioSession) -> None:
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    app.mount("/images", StaticFiles(directory=session.image_directory))
    app.get("/references/{name}")(session.describe_reference)
    app.get("/controls/{file_name}")(session.describe_image)
    app.post("/cancellations/{request_id}")(session.cancel_request)

    @app.exception_handler(UserError)
    def report_error(request: Request, error: UserError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, 400)

    @app.api_route("/", methods=["GET", "HEAD"])
    def get_page() -> FileResponse:
        return FileResponse(_PAGE_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    @app.get("/adapter")
    def describe_adapter() -> dict[str, Any]:
        return session.describe_adapter() | {"max_megabytes": MAX_REQUEST_MEGABYTES}

    @app.get("/batches")
    def list_batches() -> list[dict[str, Any]]:
        return session.batches

    @app.post("/references")
    def add_reference(content: Annotated[bytes, Body()] = b"") -> str:
        return session.add_photo(content)

    @app.post("/controls")
    def describe_record(content: Annotated[bytes, Body()] = b"") -> dict[str, Any]:
        return session.describe_record(content)

    @app.api(name="generate")
    def generate_batch(form: str) -> dict:  # type: ignore[misc]  # Gradio reads the yielded type here
        yield from session.stream_generation(form)


def _configure_gradio(host: str, temporary_directory: Path) -> None:
    """Set the variables that Gradio reads on import. Its start-up request to `host` must bypass proxies."""
    for name in [name for name in os.environ if name.startswith("GRADIO_")]:
        del os.environ[name]
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_TEMP_DIR"] = str(temporary_directory)  # the default is common to all accounts
    os.environ["no_proxy"] = f"{host},localhost,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}"
