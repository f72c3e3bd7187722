import pandas as pd

from anchorcomp.evaluation.duplicates import find_duplicate_variants


def create_rows(variant, pixels, contrast, category="mixed"):
    request = {"suite": "sweep", "prompt": "lake", "seed": [1, 2], "target_y": 0.3, "level": float("nan")}
    scores = {"pixels": list(pixels), "contrast": contrast, "clipped": 0.0, "horizon_y": 0.3}
    return pd.DataFrame({"category": category, "variant": variant, **request, **scores})


def list_duplicates(*others):
    duplicates = find_duplicate_variants(pd.concat([create_rows("baseline", "ab", [0.1, 0.2]), *others]))
    return [(pair.second.name, pair.identical_count, pair.common_count) for pair in duplicates]


def test_one_identical_image_is_flagged():
    assert list_duplicates(create_rows("concat", "ax", [0.1, 0.3])) == [("mixed-concat", 1, 2)]


def test_scores_equal_within_tolerance_are_flagged():
    assert list_duplicates(create_rows("concat", "xy", [0.10001, 0.19999])) == [("mixed-concat", 0, 2)]


def test_different_images_and_different_categories_are_not_flagged():
    assert not list_duplicates(
        create_rows("lora", "xy", [0.1, 0.21]), create_rows("baseline", "ab", [0.1, 0.2], "desert")
    )
