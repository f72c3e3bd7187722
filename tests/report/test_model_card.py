import json
import re
import shutil

import pandas as pd
import pytest
from huggingface_hub import ModelCard

from anchorcomp.compose.artist import Artist
from anchorcomp.report.model_card import EvaluationRows, write_model_card
from anchorcomp.utils.errors import UserError


def test_it_states_the_base_and_the_control_measured_at_the_kept_step(adapter_of, tmp_path):
    directory = shutil.copytree(adapter_of(), tmp_path / "thirds")
    config = json.loads((directory / "adapter.json").read_text())
    (directory / "adapter.json").write_text(json.dumps(config | {"base": "some/base"}))
    (directory / "validation.csv").write_text(
        "step,seed,target_y,horizon_y,horizon_conf\n2,1,0.3,0.9,1\n5,1,0.3,0.32,1\n5,1,0.7,0.5,0\n"
    )
    rows = pd.DataFrame({"series": [0, 1], "target_y": 0.5, "horizon_y": [0.51, 0.47], "horizon_conf": 1})
    written = ModelCard(write_model_card(directory, EvaluationRows(rows, "dinov2")).read_text())
    assert written.data.base_model == "some/base"
    assert re.search(r"a miss counting 0.5 \| 0.020 \[0.010, 0.030\] \| 0.260", written.text)
    assert "| No horizon found | 0% | 50% |" in written.text
    assert "a LoRA loader cannot steer" in written.text


def test_its_example_runs_and_it_claims_no_figure_that_it_lacks(adapter_of, base_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(adapter_of("subject"), tmp_path / "ADAPTER")
    (tmp_path / "BASE_DIRECTORY").symlink_to(base_of())
    text = write_model_card(directory).read_text()
    assert "## Measured control\n\nIt has not been measured" in text
    assert str(base_of()) not in text
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    assert (tmp_path / "image.png").is_file()


def test_an_adapter_without_a_recorded_base_asks_for_one(adapter_of, tmp_path):
    directory = shutil.copytree(adapter_of(), tmp_path / "thirds")
    config = json.loads((directory / "adapter.json").read_text())
    (directory / "adapter.json").write_text(json.dumps(config | {"base": "", "base_digest": ""}))
    card = ModelCard(write_model_card(directory).read_text())
    assert card.data.base_model is None and 'from_pretrained("BASE_DIRECTORY")' in card.text
    with pytest.raises(UserError, match="records no base"):
        Artist(directory)
