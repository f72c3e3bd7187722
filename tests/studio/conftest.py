import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from anchorcomp.compose.artist import Artist
from anchorcomp.studio.session import StudioSession


@pytest.fixture(scope="session")
def start_studio(tmp_path_factory):
    """Return a context manager that serves an adapter on loopback, and yields its address and session."""
    pytest.importorskip("fastapi", reason="needs the studio extra")
    from anchorcomp.studio.server import serve_studio

    @contextmanager
    def serve_adapter(adapter_directory, evaluator=None):
        session = StudioSession(Artist(adapter_directory), tmp_path_factory.mktemp("studio"), evaluator)
        with patch.dict(os.environ), serve_studio(session, "127.0.0.1", None) as url:
            yield url, session

    return serve_adapter


@pytest.fixture(scope="module")
def studio(start_studio, adapter_of):
    with start_studio(adapter_of()) as url_and_session:
        yield url_and_session
