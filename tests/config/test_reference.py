from argparse import Namespace
from pathlib import Path

import pytest

from anchorcomp.cli import settings as settings_command
from anchorcomp.config.reference import render_reference
from anchorcomp.utils.errors import UserError


def test_settings_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == render_reference() + "\n", "Run the command at the top of docs/settings.md."


def test_command_prints_value_source_and_meaning(tmp_path, capsys):
    arguments = ["preset=demo", f"out={tmp_path}", "train.seed=3", "variants.mine.like=placed"]
    settings_command.run_command(Namespace(arguments=["train.", *arguments]))
    output = capsys.readouterr().out
    assert "train.seed=3  (command line)\n    Random seed.\n" in output
    assert "train.width=128  (preset mini)" in output
    assert "train.nodes=1  (default)" in output
    assert "generate." not in output
    settings_command.run_command(Namespace(arguments=["variants.mine", *arguments]))
    assert "variants.mine.recipe.crop=random  (variant placed)" in capsys.readouterr().out


def test_unknown_prefix_gets_a_suggestion(tmp_path):
    with pytest.raises(UserError, match="Did you mean train"):
        settings_command.run_command(Namespace(arguments=["trian", f"out={tmp_path}"]))
