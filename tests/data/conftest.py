import pytest


@pytest.fixture
def create_files(tmp_path):
    """A function that creates the empty files `names` and the files in `text`, and returns their root."""

    def create(*names, text=None):
        for name, content in {**dict.fromkeys(names, ""), **(text or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return create
