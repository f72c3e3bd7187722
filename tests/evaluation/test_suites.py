from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anchorcomp.config.evaluation import GenerateSettings
from anchorcomp.config.loader import load_settings
from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.config.variants import Variant
from anchorcomp.evaluation.prompts import Prompt
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.suites import Suite, split_into_shards


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return load_settings(["preset=paper", f"out={tmp_path_factory.mktemp('paper')}"])


def list_samples(settings, category, variant):
    return {
        suite.name: suite.list_samples()
        for suite in create_protocol(settings).list_suites(ModelId(category, variant))
    }


def test_every_model_gets_the_default_sweep(paper):
    for model in paper.models:
        targets = Counter(
            sample.target_y for sample in list_samples(paper, model.category, model.variant)["sweep"]
        )
        assert targets == dict.fromkeys([0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8], 20)


def test_conditioned_variants_get_equal_samples_with_one_seed_per_series(paper):
    sweep = list_samples(paper, "mixed", "placed")["sweep"]
    assert sweep == list_samples(paper, "mixed", "paper")["sweep"]
    assert len({(sample.series, sample.prompt, sample.seed) for sample in sweep}) == 20


def test_unconditioned_variant_gets_a_new_seed_per_sample(paper):
    lora, placed = (list_samples(paper, "mixed", variant)["sweep"] for variant in ("lora", "placed"))
    assert len({sample.seed for sample in lora}) == len(placed)
    assert {(r.prompt, r.seed) for r in placed} < {(r.prompt, r.seed) for r in lora}
    assert [(r.series, r.prompt, r.target_y) for r in lora] == [
        (r.series, r.prompt, r.target_y) for r in placed
    ]


def test_table3_has_ten_prompts_six_seeds_and_five_variants(paper):
    tables = [list_samples(paper, "mixed", variant)["table3"] for variant in paper.variant]
    assert len(tables) == 5 and all(table == tables[0] for table in tables)
    assert list(Counter(sample.prompt for sample in tables[0]).values()) == [6] * 10
    assert len({sample.prompt_category for sample in tables[0]}) == 6
    assert {sample.target_y for sample in tables[0]} == {0.333}


@pytest.mark.parametrize("category", ["mountain", "forest", "desert"])
def test_table4_has_ten_prompts_and_ten_seeds_matched_by_the_mixed_model(paper, category):
    samples = list_samples(paper, category, "paper")["table4"]
    assert list(Counter(sample.prompt for sample in samples).values()) == [10] * 10
    matched = list_samples(paper, "mixed", "paper")[f"matched-{category}"]
    assert [(r.prompt, r.seed) for r in matched] == [(r.prompt, r.seed) for r in samples]


def test_paper_validation_has_four_prompts_at_one_third(paper):
    samples = create_protocol(paper).list_validation_samples("forest")
    assert [(r.seed, r.target_y) for r in samples] == [(seed, 0.333) for seed in (42, 43, 44, 45)]
    assert len({r.prompt for r in samples if "forest" in r.prompt}) == 4


def test_sweep_validation_uses_seeds_outside_the_suites(tmp_path):
    settings = load_settings([f"out={tmp_path}", "generate.validation_seeds=500", "generate.table3_seeds=60"])
    samples = create_protocol(settings).list_validation_samples("mixed")
    assert {sample.target_y for sample in samples} == {0.2, 0.5, 0.8}
    tested = {sample.seed for suite in list_samples(settings, "mixed", "placed").values() for sample in suite}
    assert not tested & {sample.seed for sample in samples}


def test_paper_mini_has_the_models_and_tables_of_paper(paper, tmp_path):
    small = load_settings(["preset=paper-mini", f"out={tmp_path}"])
    assert small.models == paper.models and small.base == "small"
    assert small.train.category_steps / small.train.steps == paper.train.category_steps / paper.train.steps
    assert len(list_samples(small, "mixed", "paper")["table3"]) == 60
    assert len(list_samples(small, "desert", "paper")["table4"]) == 100


def test_subject_boxes_cover_all_centres_and_fit_the_frame():
    samples = Suite("subject", [Prompt("", "")], 25, [0.2, 0.5, 0.8], sizes=[[0.2, 0.5]]).list_samples()
    assert len({(sample.target_y, *sample.box[:2]) for sample in samples}) == 75
    assert {(0.333, 0.667), (0.15, 0.85)} < {tuple(sample.box[:2]) for sample in samples}
    for x, y, width, height in (sample.box for sample in samples):
        assert min(x, 1 - x) >= width / 2 - 1e-4 and min(y, 1 - y) >= height / 2 - 1e-4
        assert width / height == pytest.approx(0.4) and height in (0.3, 0.5)


SETTINGS = Settings(variants={"placed": Variant()})


@given(seeds=st.integers(1, 9), batch=st.integers(1, 9), shard_size=st.integers(1, 99))
def test_shards_partition_the_samples_at_batch_boundaries(seeds, batch, shard_size):
    generate = GenerateSettings(
        prompts="words",
        seeds=seeds,
        batch=batch,
        shard_size=shard_size,
        table3_seeds=3,
        fg_ratio=[0.1, 0.2],
    )
    settings = replace(SETTINGS, generate=generate)
    suites = create_protocol(settings).list_suites(settings.models[0])
    shards = split_into_shards(generate, settings.models[0], "weights", suites)
    expected = [sample for suite in suites for sample in suite.list_samples()]
    assert [sample for shard in shards for sample in shard.list_samples()] == expected
    assert len({shard.get_image_path(sample) for shard in shards for sample in shard.list_samples()}) == len(
        expected
    )
    assert len({shard.name for shard in shards}) == len(shards)
    assert all(shard.start % batch == 0 and shard.list_samples() for shard in shards)
