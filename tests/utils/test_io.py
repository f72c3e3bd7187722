import os
import stat
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from anchorcomp.utils.errors import UserError
from anchorcomp.utils.fingerprint import is_well_formed
from anchorcomp.utils.io import atomic_write, compute_digest, read_json, remove_path, write_json, write_text
from anchorcomp.utils.ledger import LEDGER_FILE, Ledger


@pytest.fixture
def out(tmp_path):
    """An output directory with an empty ledger."""
    Ledger(tmp_path).create()
    return tmp_path


def write_directory(path, *names):
    with atomic_write(path) as directory:
        directory.mkdir()
        for name in names:
            (directory / name).write_text("output")


def read_files(directory):
    return {path.name: path.read_text() for path in directory.rglob("*") if path.is_file()}


def test_failed_write_keeps_the_previous_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(OSError, match="No space"), atomic_write(path) as temporary_path:
        temporary_path.write_text("half")
        raise OSError("No space left on device")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_directory_replaces_the_previous_one(out):
    write_directory(out / "report/figures", "first")
    write_directory(out / "report/figures", "second")
    assert sorted(path.name for path in (out / "report").rglob("*")) == ["figures", "second"]


def test_user_file_survives_replacement_and_removal_of_its_directory(out):
    figures = out / "report/figures"
    write_directory(figures, "first", "both")
    (figures / "user.png").write_text("user")
    write_directory(figures, "second", "both")
    assert read_files(figures) == {"second": "output", "both": "output", "user.png": "user"}
    remove_path(figures)
    assert read_files(figures) == {"user.png": "user"}


def test_unrecorded_file_is_never_replaced(out):
    (out / "report").mkdir()
    (out / "report/index.html").write_text("user")
    with pytest.raises(UserError, match=r"index\.html was not written by anchorcomp"):
        write_text(out / "report/index.html", "output")
    with pytest.raises(UserError, match=r"index\.html was not written by anchorcomp"):
        write_directory(out / "report", "index.html")
    assert read_files(out / "report") == {"index.html": "user"}


def test_edited_output_is_archived_before_it_is_replaced(out, capsys):
    write_text(out / "anchors.csv", "first")
    (out / "anchors.csv").write_text("edited")
    write_text(out / "anchors.csv", "second")
    assert (out / "anchors.csv").read_text() == "second"
    assert read_files(out / "archive") == {"anchors.csv": "edited"}
    assert str(out / "archive") in capsys.readouterr().err


def test_output_with_a_new_modification_time_counts_as_unmodified(out):
    write_text(out / "anchors.csv", "first")
    os.utime(out / "anchors.csv", (0, 0))
    write_text(out / "anchors.csv", "second")
    assert not (out / "archive").exists()


def test_entry_after_an_incomplete_ledger_line_is_read(out):
    with (out / LEDGER_FILE).open("a") as file:
        file.write('["scores/a.json", 1')
    write_text(out / "anchors.csv", "first")
    assert Ledger(out).refresh().is_unmodified(out / "anchors.csv")


def test_concurrent_processes_record_every_file(out):
    script = (
        "import sys, pathlib; from anchorcomp.utils.io import write_text\n"
        "for index in range(20): write_text(pathlib.Path(f'{sys.argv[1]}-{index}'), 'output')"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script, out / "scores" / name]) for name in "abc"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    ledger = Ledger(out).refresh()
    assert sum(map(ledger.is_unmodified, (out / "scores").iterdir())) == 60


def test_ledger_of_a_newer_release_is_refused(tmp_path):
    (tmp_path / LEDGER_FILE).write_text('{"version": 2}\n')
    with pytest.raises(UserError, match="format version 2"):
        Ledger(tmp_path).refresh()


@pytest.mark.parametrize(
    ("suffix", "write_file"),
    [
        (".json", lambda path: path.write_text('{"key": [1, 2, 3]}')),
        (".csv", lambda path: path.write_text("file,horizon_y\na.png,0.5\n")),
        (".npy", lambda path: np.save(path, np.ones((3, 5), np.float32))),
        (".png", lambda path: Image.new("RGB", (8, 8)).save(path)),
        (".safetensors", lambda path: save_file({"weight": np.ones(9)}, path, {"version": "1"})),
    ],
)
def test_truncation_is_detected_without_a_fingerprint(tmp_path, suffix, write_file):
    path = tmp_path / f"file{suffix}"
    write_file(path)
    assert is_well_formed(path)
    for size in (path.stat().st_size - 4, 10, 0):
        os.truncate(path, size)
        assert not is_well_formed(path)


def test_private_files_are_reset_to_the_umask(tmp_path):
    script = (
        "import sys, pathlib; from anchorcomp.utils.io import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])) as path: path.touch(0o600)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "weights"], check=True, umask=0o007)
    assert stat.S_IMODE((tmp_path / "weights").stat().st_mode) == 0o660


def test_json_of_a_newer_release_is_refused_by_name(tmp_path):
    write_json(tmp_path / "card.json", {"a": 1}, version=2)
    assert read_json(tmp_path / "card.json", version=2) == {"a": 1}
    with pytest.raises(UserError, match=r"card\.json has format version 2"):
        read_json(tmp_path / "card.json", version=1)


def test_digest_depends_on_values_and_not_on_key_order():
    assert compute_digest({"a": 1, "b": 2}) == compute_digest({"b": 2, "a": 1})
    assert compute_digest({"a": 1, "b": 2}) != compute_digest({"a": 2, "b": 1})
