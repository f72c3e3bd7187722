import pytest

from anchorcomp.config.loader import load_settings, save_settings
from anchorcomp.config.schema import build_dataclass
from anchorcomp.config.settings import Settings
from anchorcomp.utils.errors import UserError


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_variant_names(*arguments):
    return [model.variant for model in load_settings(arguments).models]


def test_lists_make_one_model_for_each_combination_except_for_untrained_variants():
    settings = load_settings(["variant=placed,baseline", "train.seed=0,1", "train.learning_rate=1e-3,3e-3"])
    *swept, baseline = settings.models
    assert baseline.name == "mixed-baseline" and swept[1].name == "mixed-placed+learning_rate=0.001+seed=1"
    sections = [settings.select_variant(model.variant).train for model in swept]
    assert [(train.learning_rate, train.seed) for train in sections] == [
        (0.001, 0), (0.001, 1), (0.003, 0), (0.003, 1)
    ]  # fmt: skip
    assert build_dataclass(Settings, settings.to_json()) == settings


def test_sweep_is_stored_until_a_single_value_replaces_it():
    save_settings(load_settings(["train.learning_rate=1e-3,3e-3", "variants.paper.train.steps=7"]))
    assert list_variant_names() == ["placed+learning_rate=0.001", "placed+learning_rate=0.003"]
    assert list_variant_names("train.learning_rate=1e-3") == ["placed"]
    assert load_settings([]).resolved_variants["paper"].train.steps == 7
    assert load_settings(["variants.paper.train.steps="]).resolved_variants["paper"].train.steps == 10_000


def test_variant_training_settings_are_inherited_and_override_a_sweep():
    arguments = ["variants.placed.train.seed=5", "variants.mine.like=placed", "train.seed=0,1"]
    assert list_variant_names(*arguments, "variant=mine,paper") == ["mine", "paper+seed=0", "paper+seed=1"]
    assert load_settings(arguments).resolved_variants["mine"].train.seed == 5


def test_sampler_sweep_is_inherited_and_shares_one_training_run():
    arguments = ["variants.placed.sampler.steps=4,8", "variants.mine.like=placed", "variant=mine"]
    settings = load_settings(arguments)
    assert [settings.variants[model.variant].sampler.steps for model in settings.models] == [4, 8]
    assert {settings.get_trained_model(model).name for model in settings.models} == {"mixed-mine"}
    assert list_variant_names(*arguments, "variants.mine.sampler.steps=5") == ["mine"]


def test_only_a_yaml_list_sweeps_text(tmp_path):
    assert list_variant_names("train.caption_prefix=a photo, ") == ["placed"]
    (tmp_path / "mine.yaml").write_text("train.caption_prefix: ['a/b, ', '']")
    settings = load_settings(["config=mine.yaml"])
    assert [settings.select_variant(model.variant).train.caption_prefix for model in settings.models] == [
        "a/b, ",
        "",
    ]
    assert all("/" not in model.name for model in settings.models)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.seed=0,x", "train.seed=x must be an integer"),
        ("train.seed=,", "must be one value, or a list"),
        ("train.nodes=1,2", "does not change a model"),
        ("variants.paper.train.nodes=2", "Set train.nodes instead"),
        ("variants.paper.train.lr=1", "Did you mean variants.paper.train.learning_rate?"),
        ("variants.paper.train.steps=0", "variants.paper.train.steps=0 must be at least 1"),
        ("variants.paper.sampler.steps=2,501", "variants.paper.sampler.steps=501 must be at most"),
        ("variants.papr.train.steps=2", "Did you mean paper?"),
        ("train.processes=2 train.batch=2,3", "train.batch=3 does not split"),
        (f"train.seed={','.join(map(str, range(501)))} train.warmup=0,1", "the limit is 1,000"),
    ],
)
def test_invalid_sweep_is_rejected_with_its_key(arguments, message):
    with pytest.raises(UserError) as error:
        load_settings(arguments.split())
    assert message in str(error.value)


def test_swept_batch_sizes_alone_must_split_over_the_processes():
    assert list_variant_names("train.processes=8", "train.batch=8,16") == [
        "placed+batch=8",
        "placed+batch=16",
    ]
