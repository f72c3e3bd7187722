import base64
import io
import json
import re
import shutil
from collections import Counter

import pytest
from PIL import Image

from anchorcomp.stages.outputs import create_ledger
from anchorcomp.study.key import read_studies
from anchorcomp.study.pairs import select_pairs
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.ledger import LEDGER_FILE


def select_study_pairs(experiment, count=None, seed=0, suite="sweep"):
    return select_pairs(experiment.settings, pair_count=count, seed=seed, suite=suite)


def test_pairs_are_balanced_share_a_request_and_repeat_no_image(experiment):
    pairs = select_study_pairs(experiment, 18)
    cells = Counter((a.model, b.model, a.target_y) for a, b in pairs)
    assert len(cells) == 9 and set(cells.values()) == {2}
    assert all((a.series, a.target_y) == (b.series, b.target_y) and a.model != b.model for a, b in pairs)
    assert len({image.file for pair in pairs for image in pair}) == 36
    assert len({a.series for a, _ in pairs[:6]}) == 6


def test_selection_depends_on_the_seed_and_not_on_scores_or_row_order(experiment):
    before = select_study_pairs(experiment, 9)
    experiment.rows = experiment.rows.assign(error=range(54), horizon_y=0.5, contrast=0)[::-1]
    experiment.write_results()
    assert select_study_pairs(experiment, 9) == before != select_study_pairs(experiment, 9, seed=1)


def test_default_count_is_capped_by_the_available_pairs(experiment):
    assert len(select_study_pairs(experiment)) == 18


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "from 1 to 200"),
        ({"count": 201}, "from 1 to 200"),
        ({"count": 2}, "cannot cover 3 comparisons"),
        ({"count": 19}, "only 18 balanced pairs"),
        ({"suite": "swep"}, "Did you mean sweep"),
    ],
)
def test_invalid_options_are_rejected(experiment, options, message):
    with pytest.raises(UserError, match=message):
        select_study_pairs(experiment, **options)


def test_single_variant_is_rejected(create_experiment):
    with pytest.raises(UserError, match="variant=placed,baseline"):
        select_study_pairs(create_experiment("variant=placed"))


def test_missing_modified_or_incomplete_results_are_named(experiment):
    path = experiment.output_directory / "report" / "results.csv"
    experiment.rows = experiment.rows[experiment.rows["variant"] != "lora"]
    experiment.write_results()
    with pytest.raises(UserError, match="no images of mixed-lora"):
        select_study_pairs(experiment)
    path.write_text(path.read_text().replace(",", ";"))
    with pytest.raises(UserError, match="was modified or is damaged"):
        select_study_pairs(experiment)
    path.unlink()
    with pytest.raises(UserError, match=r"results\.csv is missing"):
        select_study_pairs(experiment)


def test_regenerated_image_is_rejected_before_anything_is_written(experiment):
    scored = experiment.rows
    experiment.generate_images(lora=200)
    experiment.rows = scored
    experiment.write_results()
    with pytest.raises(UserError, match=r"mixed-lora.*not the image that the report scored"):
        experiment.write_study()
    assert not (experiment.output_directory / "study").exists()


def test_page_does_not_reveal_variants(experiment):
    study, page = experiment.write_study(18)
    assert list(page.parent.iterdir()) == [page]
    html = page.read_text()
    encoded = re.findall(r"base64,([^\"]+)", html)
    text_content = re.sub(r"base64,[^\"]+", "", html + page.name).replace(study.id, "").lower()
    assert not re.findall(
        r"placed|paper|lora|baseline|concat|mixed|seed|\.png|10\d\d\b|https?:", text_content
    )
    assert not any(image.pixels in html for pair in study.pairs for image in pair)
    images = [Image.open(io.BytesIO(base64.b64decode(text))) for text in encoded]
    assert len(images) == 36
    assert {(image.format, image.size, *(name for name, _ in image.applist)) for image in images} == {
        ("JPEG", (640, 320), "APP0")
    }
    pairs = json.loads(re.search(r'application/json">(.*?)</script>', html)[1])["pairs"]
    assert {tuple(pair) for pair in pairs} == {("box", "horizon", "images", "layout", "prompt")}


def test_page_source_order_depends_only_on_pixels(create_experiment):
    experiment = create_experiment("variant=placed,paper")
    study, page = experiment.write_study(18)
    before = page.read_text().replace(study.id, "")
    experiment.rows["variant"] = experiment.rows["variant"].map({"placed": "paper", "paper": "placed"})
    experiment.write_results()
    swapped, page = experiment.write_study(18, seed=1)
    assert page.read_text().replace(swapped.id, "") == before
    assert {pair[0].model for pair in study.pairs} == {"mixed-placed", "mixed-paper"}


def test_new_study_leaves_earlier_studies_unchanged(experiment):
    first, _ = experiment.write_study()
    before = {path: path.read_bytes() for path in (experiment.output_directory / "study").rglob("*.*")}
    assert experiment.write_study()[0] == first
    experiment.generate_images(lora=200)
    second, _ = experiment.write_study()
    assert (
        read_studies(experiment.output_directory) == {first.id: first, second.id: second} and first != second
    )
    assert all(path.read_bytes() == content for path, content in before.items())


def test_modified_key_is_rejected(experiment):
    experiment.write_study()
    (key,) = experiment.output_directory.rglob("key.json")
    key.write_text(key.read_text().replace('"model": "mixed-lora"', '"model": "mixed-paper"'))
    with pytest.raises(UserError, match=r"key\.json was modified"):
        read_studies(experiment.output_directory)


def test_users_file_at_the_page_path_is_not_replaced(experiment):
    _, page = experiment.write_study()
    shutil.rmtree(experiment.output_directory / "study")
    (experiment.output_directory / LEDGER_FILE).unlink(missing_ok=True)
    create_ledger(experiment.output_directory)
    page.parent.mkdir(parents=True)
    page.write_text("the user's page")
    with pytest.raises(UserError, match=page.name):
        experiment.write_study()
    assert page.read_text() == "the user's page"
