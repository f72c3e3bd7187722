from anchorcomp.config.loader import load_settings
from anchorcomp.training import runs
from anchorcomp.training.runs import TrainingRun
from anchorcomp.utils.fingerprint import is_well_formed


def test_search_skips_a_result_that_another_task_moves_meanwhile(tmp_path, monkeypatch):
    settings = load_settings([f"out={tmp_path}"])
    first, second = (
        TrainingRun.from_settings(settings, name, "0" * 16, tmp_path / "adapters" / name, name)
        for name in ("first", "second")
    )
    with first.write_result() as directory:
        (directory / "weights.bin").write_bytes(b"1")

    def remove_and_check(path):
        path.unlink()
        return is_well_formed(path)

    monkeypatch.setattr(runs, "is_well_formed", remove_and_check)
    assert not second.is_finished
