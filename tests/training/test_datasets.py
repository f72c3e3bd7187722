from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from anchorcomp.composition.types import SKYLINE_COLUMNS, Anchor, Box, Layout
from anchorcomp.conditions.horizon import HorizonCondition
from anchorcomp.config.loader import load_settings
from anchorcomp.config.training import TrainSettings
from anchorcomp.config.variants import AdapterSettings, RecipeSettings
from anchorcomp.data.anchor_table import Photo
from anchorcomp.model.schedules import FlowSchedule
from anchorcomp.training.datasets import (
    DenoisingDataset,
    DenoisingExample,
    DenoisingLoss,
    select_usable_photos,
)
from anchorcomp.training.views import list_views, read_views
from anchorcomp.utils.errors import UserError

TRAIN = TrainSettings(width=768, height=400)


def create_photo(width, height, horizon, name="a", category="desert", confidence=0.9):
    anchor = Anchor(horizon, confidence, 0.3, 0.1)
    skyline = np.full(SKYLINE_COLUMNS, horizon, np.float32)
    return Photo(f"{name}.png", name, width, height, name, category, "train", anchor, skyline)


def create_dataset(photos, train=TRAIN, **recipe):
    """Return a dataset with constant latents, whose prompts say whether a caption is present."""
    return DenoisingDataset(
        photos, lambda *_: torch.ones(2, 1, 1, 1), bool, train, RecipeSettings(**recipe), downscale=8, seed=0
    )


def sample_crops(dataset, count):
    return [dataset.sample_crop(index, np.random.default_rng(index)) for index in range(count)]


@given(st.integers(16, 9000), st.integers(16, 9000), st.sampled_from([4, 8, 16]))
def test_views_cover_the_frame_in_whole_cells_and_keep_the_aspect_ratio(width, height, downscale):
    for view in list_views(create_photo(width, height, 0.5), TRAIN, downscale):
        assert view.width % downscale == view.height % downscale == 0
        assert 768 <= view.width <= 2 * 768 and 400 <= view.height <= 3 * 400
        assert view.width / (view.width_fraction * width) == pytest.approx(
            view.height / (view.height_fraction * height), rel=2e-3
        )


@pytest.mark.parametrize("recipe", [{"crop": "centre"}, {"crop": "random"}, {"even_share": 1}])
@pytest.mark.parametrize("size", [(800, 600), (1949, 1024), (500, 900)])
def test_anchor_matches_the_horizon_row_of_the_cropped_latent(recipe, size, tmp_path):
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8) + 60
    pixels[: round(0.42 * height)] = 200
    Image.fromarray(pixels).save(tmp_path / "a.png")
    photo = create_photo(width, height, 0.42)
    sky = [torch.tensor(view[..., 0] > 130).float() for view in read_views(tmp_path, photo, TRAIN, 8)]
    latents = [torch.nn.functional.avg_pool2d(torch.stack([mask, 0 * mask])[:, None], 8) for mask in sky]
    encode_composition = HorizonCondition(AdapterSettings()).encode_composition
    dataset = DenoisingDataset(
        [photo],
        lambda _, view: latents[view],
        lambda _: None,
        TRAIN,
        RecipeSettings(**recipe),
        downscale=8,
        seed=0,
        encode_composition=encode_composition,
    )
    horizon_examples = [
        example for example in map(dataset.__getitem__, range(24)) if example.inputs["anchor"][1] > 0
    ]
    assert len(horizon_examples) >= 6
    for example in horizon_examples:
        assert example.latent.shape == (1, 50, 96)
        assert example.latent.mean().item() == pytest.approx(example.inputs["anchor"][0].item(), abs=0.004)


def sample_annotated_examples(photo, latents, count, **recipe):
    """Return `count` examples of `latents`, whose inputs are their compositions: a box and its region."""
    box, regions = Box(0.45, 0.5, 0.2, 0.25), np.zeros((40, 40), np.uint8)
    regions[15:25, 14:22] = 1
    annotations = SimpleNamespace(
        get_subject=lambda _: box, read_layout=lambda _: Layout(regions, ("house",))
    )
    latent = lambda _, view: latents[view]  # noqa: E731
    dataset = DenoisingDataset(
        [photo],
        latent,
        lambda _: None,
        TRAIN,
        RecipeSettings(**recipe),
        downscale=8,
        seed=0,
        encode_composition=lambda composition: composition,
        annotations=annotations,
    )
    return [dataset[index] for index in range(count)]


def test_layout_and_subject_match_the_crop(tmp_path):
    pixels = np.zeros((1000, 2000, 3), np.uint8) + 60
    pixels[375:625, 700:1100] = 200
    Image.fromarray(pixels).save(tmp_path / "a.png")
    photo = create_photo(2000, 1000, 0.4)
    bright = [
        torch.tensor(view[4::8, 4::8, 0] > 130).float() for view in read_views(tmp_path, photo, TRAIN, 8)
    ]
    examples = sample_annotated_examples(
        photo, [torch.stack([mask, 0 * mask])[:, None] for mask in bright], 20, crop="random"
    )
    assert len({example.inputs.subject for example in examples}) > 5
    for example in examples:
        bright_mask = example.latent[0].numpy() > 0
        assert (example.inputs.layout.crop((0, 0, 1, 1), 96, 50).regions != bright_mask).mean() < 0.02
        if example.inputs.subject:
            rows, columns = np.nonzero(bright_mask)
            centre = ((columns.mean() + 0.5) / 96, (rows.mean() + 0.5) / 50)
            assert (example.inputs.subject.x, example.inputs.subject.y) == pytest.approx(centre, abs=0.015)


def test_partial_examples_drop_each_part_independently():
    examples = sample_annotated_examples(
        create_photo(768, 400, 0.5), [torch.ones(2, 1, 1, 1)] * 2, 400, partial_share=0.5
    )
    compositions = [example.inputs for example in examples]
    parts = [
        (entry.anchor.horizon_conf > 0, bool(entry.subject), entry.layout.regions.any())
        for entry in compositions
    ]
    assert len(set(parts)) == 8
    assert np.mean(parts, axis=0) == pytest.approx([0.75] * 3, abs=0.07)


def test_even_crops_spread_the_horizon_over_the_frame():
    photos = [create_photo(1949, 1024, height) for height in (0.3, 0.4, 0.5, 0.6)]
    heights = [crop.anchor.horizon_y for crop in sample_crops(create_dataset(photos, even_share=1), 800)]
    assert np.histogram(heights, 4, (0.1, 0.9))[0].min() > 160


def test_crop_without_the_horizon_has_zero_confidence():
    anchor = sample_crops(create_dataset([create_photo(500, 900, 0.1)]), 1)[0].anchor
    assert (anchor.horizon_y, anchor.horizon_conf) == (0.5, 0)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("condition=horizon variant=paper", [0.05, 0.05, 0.05, 0.85]),
        ("condition=layout variant=paper", [0.1 * 0.1, 0.1 * 0.9, 0.9 * 0.1, 0.9 * 0.9]),
        ("condition=layout variant=no-layout-dropout", [0, 0.1, 0, 0.9]),
    ],
)
def test_dropout_frequencies_match_each_paper(arguments, expected, tmp_path):
    settings = load_settings([*arguments.split(), f"out={tmp_path}"])
    dropout = settings.variants[settings.variant[0]].recipe.dropout
    dataset = create_dataset([create_photo(768, 400, 0.5)], dropout=dropout)
    counts = Counter(
        (bool(example.prompt), bool(example.condition_mask))
        for example in map(dataset.__getitem__, range(4000))
    )
    fractions = [counts[text, anchor] / 4000 for text in (False, True) for anchor in (False, True)]
    assert fractions == pytest.approx(expected, abs=0.012)


def test_each_epoch_has_every_photo_once_in_a_new_order():
    dataset = create_dataset([create_photo(768, 400, 0.5, str(index)) for index in range(20)])
    names = [crop.photo.sha for crop in sample_crops(dataset, 40)]
    assert len(set(names[:20])) == len(set(names[20:])) == 20
    assert names[:20] != names[20:]


def test_balance_oversamples_a_small_category():
    photos = [create_photo(768, 400, 0.5, category=name) for name in ["forest"] * 9 + ["desert"]]
    crops = sample_crops(create_dataset(photos, TrainSettings(balance=1)), 18)
    assert Counter(crop.photo.category for crop in crops) == {"forest": 9, "desert": 9}


def test_even_crops_need_a_photo_with_a_horizon():
    with pytest.raises(UserError, match="None of the 1 training photos has a horizon"):
        select_usable_photos([create_photo(768, 400, 0.5, confidence=0)], RecipeSettings(even_share=1))


def test_preserved_ground_has_the_bases_prediction_as_its_target_at_low_noise():
    prediction, zeros = torch.zeros(2, 1, 4, 2, requires_grad=True), torch.zeros(2, 1, 4, 2)

    def predict_velocity(latents, timesteps, prompts, inputs, *_):
        return prediction if inputs else zeros + 5

    inputs = {"outline": torch.full((2, 32), 0.5)}
    batch = DenoisingExample(zeros, zeros + 1, torch.tensor([0.3, 0.99]), None, inputs, None, None)
    DenoisingLoss(predict_velocity, FlowSchedule(), 0, preserve_ground=0.9)(batch).backward()
    targets = -prediction.grad * prediction.numel() / 2
    assert targets[:, 0, :, 0].tolist() == [[1, 1, 5, 5], [1, 1, 1, 1]]
