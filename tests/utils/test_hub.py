from pathlib import Path

import pytest

from anchorcomp.utils.hub import is_local_path, resolve_portable_path, to_portable_path, to_shareable_path


@pytest.mark.parametrize(
    ("source", "start", "stored"),
    [
        ("/home/ana/runs/demo/base", "/home/ana/runs/demo/adapters/placed", "../../base"),
        ("/scratch/ana/runs/base", "/scratch/ana", "./runs/base"),
        ("/home/ana/models/sd15", "/scratch/ana/adapters/placed", "~/models/sd15"),
        ("ansel/base", "/home/ana", "ansel/base"),
    ],
)
def test_a_portable_path_hides_the_user_name_and_resolves_again(monkeypatch, source, start, stored):
    monkeypatch.setenv("HOME", "/home/ana")
    assert to_portable_path(source, Path(start)) == stored
    assert is_local_path(stored) == is_local_path(source) == source.startswith("/")
    assert resolve_portable_path(stored, Path(start)) == resolve_portable_path(source, Path(start)) == source


def test_path_that_shares_only_the_root_names_no_parent_and_still_resolves(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    base = tmp_path / "clients/acme/base"
    stored = to_shareable_path(str(base), [Path("/srv/images"), Path("/")])
    assert "clients" not in stored and "acme" not in stored and tmp_path.name not in stored
    assert resolve_portable_path(stored, Path("/srv/images")) == str(base)
    assert to_shareable_path(str(base), [Path("/srv/images"), tmp_path]) == "./clients/acme/base"
