from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from anchorcomp.compose.artist import Artist
from anchorcomp.compose.prompt_file import read_prompt_file
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("change_directory")


@pytest.fixture
def run_batch(run_command, adapter_of):
    return lambda arguments: run_command(f"--adapter {adapter_of()} --horizon 0.3 --steps 1 {arguments}")


@pytest.fixture
def batch_prompts(monkeypatch):
    """The prompts of each batch. The prompt "stop" raises KeyboardInterrupt the first time."""
    batches, generate_batch = [], Artist.generate_batch

    def record_batch(artist, requests, *args, **options):
        batches.append([request.prompt for request in requests])
        if batches[-1] == ["stop"] and batches.count(["stop"]) == 1:
            raise KeyboardInterrupt
        return generate_batch(artist, requests, *args, **options)

    monkeypatch.setattr(Artist, "generate_batch", record_batch)
    return batches


def test_rows_replace_options_and_share_batches(run_batch, run_command, batch_prompts):
    Path("prompts.csv").write_text(
        'prompt,horizon,seed,width,notes\nocean,,,,a\n"forest, dark",0.7,50,48,\ndesert,2/3\n'
    )
    status, output = run_batch("--prompts prompts.csv --count 2 --seed 10 --batch-size 3")
    records = {path.name: read_metadata(path) for path in sorted(Path("images").iterdir())}
    assert status == 0 and "Ignoring these columns of prompts.csv: notes" in output
    assert [*records] == [f"000{row}-{number}.png" for row in (1, 2, 3) for number in (1, 2)]
    assert [record["seed"] for record in records.values()] == [10, 11, 50, 51, 14, 15]
    assert [record["anchor"]["horizon_y"] for record in records.values()][::2] == [0.3, 0.7, 2 / 3]
    assert batch_prompts == [["ocean", "ocean", "desert"], ["desert"], ["forest, dark"] * 2]
    run_command("--again images/0003-1.png")
    assert np.abs(np.array(Image.open("picture.png"), int) - Image.open("images/0003-1.png")).max() <= 1


def test_interrupted_run_resumes_and_a_changed_one_is_rejected(run_batch, batch_prompts, monkeypatch):
    Path("prompts.txt").write_text("ocean, calm\n\nforest\nstop\n")
    arguments = "--prompts prompts.txt --batch-size 2 --out kept"
    assert run_batch(arguments)[0] == 75
    assert "Skipping 2 finished image(s); 1 remain" in run_batch(arguments)[1]
    assert batch_prompts == [["ocean, calm", "forest"], ["stop"], ["stop"]]
    monkeypatch.delattr(Artist, "__init__")
    assert run_batch(arguments)[0] == 0
    for change in ("--guidance 3", "--seed 1000000"):
        assert "kept/0001.png exists, and has another" in run_batch(f"{arguments} {change}")[0]
    Path("kept/0002.png").write_text("mine")
    assert "kept/0002.png exists. Choose" in run_batch(arguments)[0]


def test_count_numbers_the_images_of_one_prompt_and_reports_inexact_ones(run_batch, horizon_errors):
    horizon_errors |= {1: 0.03}
    status, output = run_batch("ocean --count 2 --seed 1 --exact --width 190 --out sea.png")
    assert sorted(path.name for path in Path().iterdir()) == ["sea-0001.png", "sea-0002.png"]
    assert status == 1 and "in 1 of 2 images" in output


def test_invalid_row_is_rejected_by_line_before_loading(run_batch, monkeypatch):
    monkeypatch.delattr(Artist, "__init__")
    for cells, message in (("1.5,", "horizon=1.5"), (",40", "from -15 to 15 degrees")):
        Path("prompts.csv").write_text(f"prompt,horizon,tilt\nocean\nforest,{cells}\n")
        error = run_batch("--prompts prompts.csv")[0]
        assert "prompts.csv, line 3: " in error and message in error


def test_spreadsheet_export_is_read():
    Path("mask.png").touch()
    Path("list.txt").write_text(
        "\ufeffPrompt;Seed;Negative prompt;Strength;layout\r\nsea, calm;7.0;blur;0,5;mask.png\r\n;;;;\r\n"
    )
    (row,), _ = read_prompt_file(Path("list.txt"))
    expected = {"prompt": "sea, calm", "seed": 7, "negative_prompt": "blur", "anchor_strength": 0.5}
    assert row.fields == expected | {"layout": Path("mask.png")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\nocean\n", "needs a `prompt` column"),
        (b"prompt\n", "holds no prompts"),
        (b"prompt,horizn\nocean,0.3\n", "Did you mean horizon"),
        (b"prompt,seed,Seed\nocean,1,2\n", "two columns named seed"),
        (b"prompt,seed\nocean,1.2E+11\n", "line 2: seed=1.2E"),
        (b"prompt,seed\n,1\n", "line 2: the prompt is empty"),
        (b"prompt\nocean, calm\n", "Quote text"),
        (b"prompt,like\nocean,absent.jpg\n", "like=absent.jpg is not a file"),
        (b"prompt\ncaf\xe9\n", "not UTF-8"),
    ],
)
def test_invalid_table_is_rejected(content, message):
    Path("prompts.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_prompt_file(Path("prompts.csv"))
