import gc
import sys
from importlib import import_module

import pytest

from anchorcomp.utils import imports


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_only_the_listed_packages_are_deferred_and_the_interpreter_is_restored(tmp_path, monkeypatch):
    for name in ("example_deferred", "example_eager"):
        (tmp_path / f"{name}.py").write_text("VALUE = 1")
    (tmp_path / "example_library.py").write_text("import example_deferred\nimport example_eager")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_IMPORTERS", ("example_library",))
    monkeypatch.setattr(imports, "_DEFERRED_PACKAGES", ("example_deferred",))
    with imports.accelerate_imports():
        library = import_module("example_library")
        assert not gc.isenabled()
    assert "example_eager" in sys.modules and "example_deferred" not in sys.modules
    assert library.example_deferred.VALUE == 1
    assert gc.isenabled() and (sys.get_lazy_imports(), sys.get_lazy_imports_filter()) == ("normal", None)
