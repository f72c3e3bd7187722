import json
import pickle
from dataclasses import asdict, replace

import pytest
from hypothesis import example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from anchorcomp.config.loader import CONFIGS, VERSION, load_settings, save_settings
from anchorcomp.config.schema import build_dataclass
from anchorcomp.config.settings import Settings
from anchorcomp.config.variants import AdapterSettings, SamplerSettings
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.io import compute_digest


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("preset", sorted(path.stem for path in (CONFIGS / "presets").iterdir()))
def test_every_preset_loads_without_writing_and_survives_serialization(preset, tmp_path):
    settings = load_settings([f"preset={preset}"])
    assert (settings.preset, settings.output_directory) == (preset, tmp_path / "runs" / preset)
    assert list(tmp_path.iterdir()) == []
    assert build_dataclass(Settings, asdict(settings)) == settings == pickle.loads(pickle.dumps(settings))
    save_settings(settings)
    assert compute_digest(load_settings([f"preset={preset}"])) == compute_digest(settings)


def test_each_category_is_one_model():
    settings = load_settings(["category=Mountain, forest,mixed"])
    assert [model.name for model in settings.models] == ["mountain-placed", "forest-placed", "mixed-placed"]
    assert load_settings(['category="Sea, coast", 海']).category == ["sea, coast", "海"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("catgory=desert", "Unknown setting catgory. Did you mean category?"),
        ("train.stps=5", "Did you mean train.steps?"),
        ("train.lr=1e-3", "Did you mean train.learning_rate?"),
        ("warmup=5", "Did you mean train.warmup?"),
        ("sampler.steps=5", "Did you mean variants.NAME.sampler.steps?"),
        ("lora_rank=4", "Did you mean variants.NAME.adapter.lora_rank?"),
        ("variants.placed.steps=5", "Did you mean variants.placed.sampler.steps?"),
        ("variants.plcaed.sampler.steps=20", "Did you mean placed?"),
        ("variant=plcaed", "Did you mean placed?"),
        ("preset=dmeo", "Did you mean demo?"),
        ("condition=layuot", "Did you mean layout?"),
        ("condition=base", "condition=base"),
        ("evaluate.judge=dino", "Did you mean dinov2?"),
        ("site.acount=lab", "Did you mean site.account?"),
        ("site.gpu.minutes=long", "gpu.minutes=long must be an integer"),
        ("train.steps=many", "train.steps=many must be an integer"),
        ("train.steps=0", "train.steps=0 must be at least 1"),
        ("train.deepspeed=maybe", "train.deepspeed=maybe must be true or false"),
        ("train.learning_rate=nan", "train.learning_rate=nan must be a finite number"),
        ("train.learning_rate=inf", "train.learning_rate=inf must be a finite number"),
        ("variants.paper.request=1,1,inf", "variants.paper.request=inf must be a finite number"),
        ("variants.paper.sampler.steps=501", "variants.paper.sampler.steps=501 must be at most 500"),
        ("variants.concat.adapter.regions=true", "variants.concat.adapter.regions=True needs adapter.branch"),
        ("scenes.count=1000000000", "scenes.count=1000000000 must be at most 1,000,000"),
        ("train.batch=1000000000", "train.batch=1000000000 must be at most 65,536"),
        ("evaluate.noise_pictures=1000000000", "must be at most 10,000"),
        (f"train.seed={10**22}", f"train.seed={10**22} must be at most"),
        ("train.width=100", "train.width=100 must be a multiple of 8"),
        ("train.processes=3", "does not split over 3 processes"),
        ("generate.targets=20,50", "generate.targets=20 must be at most 1."),
        ("generate.targets=0.3,0.3", "must not repeat a value"),
        ("generate.targets=", "generate.targets is empty"),
        ("generate.fg_ratio=-0.1,0.2", "generate.fg_ratio=-0.1 must be at least 0."),
        ("generate.seeds=200000", "the limit is 1,000,000"),
        ("generate.validation_seeds=1000", "at most 500"),
        ("refine.tile=16", "refine.tile=16 must be at least 32"),
        ("train=5", "train must hold"),
        ("train.steps.first=5", "train.steps takes a value"),
        ("category=", "category= is empty"),
        ("category=../up", "cannot name a directory"),
        ("evaluate.external.a/b=images", "cannot name a directory"),
        ("desert", "Write it as key=value"),
        ("config=absent.yaml", "Cannot read absent.yaml"),
    ],
)
def test_invalid_setting_is_rejected_with_its_key_and_cause(argument, message):
    with pytest.raises(UserError) as error:
        load_settings([argument])
    assert message in str(error.value)


def test_section_is_validated_when_constructed_in_code():
    with pytest.raises(UserError, match=r"sampler\.steps=0 must be at least 1"):
        replace(SamplerSettings(), steps=0)


def test_digest_does_not_depend_on_how_a_number_is_written():
    train = load_settings(["train.clip_norm=1", "train.steps=010000"]).train
    assert compute_digest(train) == compute_digest(load_settings([]).train)


def test_residual_branch_accepts_outline_without_offsets():
    assert AdapterSettings(branch="residual", outline=True, regions=True).outline
    with pytest.raises(UserError, match=r"needs adapter\.places"):
        AdapterSettings(outline=True)


def test_stored_settings_keep_values_and_absolute_paths(tmp_path, monkeypatch):
    save_settings(load_settings(["preset=mini", "out=exp", "data=photos", "train.steps=7"]))
    monkeypatch.chdir("/")
    reloaded = load_settings([f"out={tmp_path / 'exp'}", "train.seed=3"])
    assert (reloaded.preset, reloaded.train.steps, reloaded.train.seed) == ("mini", 7, 3)
    assert reloaded.photo_directory == tmp_path / "photos"


def test_external_directory_is_stored_until_it_is_cleared(tmp_path):
    save_settings(load_settings(["evaluate.external.Other=images"]))
    assert load_settings([]).evaluate.external == {"Other": str(tmp_path / "images")}
    assert load_settings(["evaluate.external.Other="]).evaluate.external == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"theme": "dark"}, "was not written by anchorcomp"),
        ({"version": VERSION + 1, "variants": {}}, f"format version {VERSION + 1}"),
    ],
)
def test_unreadable_settings_file_is_named(tmp_path, content, message):
    (tmp_path / "settings.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"settings.json .*{message}"):
        load_settings([f"out={tmp_path}"])


def test_experiment_keeps_its_preset_and_condition():
    save_settings(load_settings(["preset=mini", "condition=Layout", "out=exp"]))
    assert load_settings(["out=exp"]).variants["placed"].adapter.regions
    with pytest.raises(UserError, match="holds an experiment with preset=mini"):
        load_settings(["preset=demo", "out=exp"])
    with pytest.raises(UserError, match="holds an experiment with condition=layout"):
        load_settings(["condition=subject", "out=exp"])


def test_data_argument_replaces_rendered_scenes(tmp_path):
    assert load_settings(["preset=demo", "data=mine"]).photo_directory == tmp_path / "mine"


def test_keywords_extend_the_defaults():
    keywords = load_settings(["extract.keywords.lake=pond,mere"]).extract.keywords
    assert keywords == load_settings([]).extract.keywords | {"lake": ["pond", "mere"]}


@pytest.mark.parametrize(
    "text",
    [
        "train:\n  steps: 7\n  learning_rate: 1e-3\ncategory: [desert, forest]\n",
        "\ufeff# mine\r\nTrain:\r\n  Steps: 7\r\n\r\n  Learning-Rate: 0.001\r\nCategory: Desert, Forest\r\n",
        '{"train.steps": 7, "train.learning_rate": 0.001, "category": ["desert", "forest"]}',
    ],
)
def test_config_file_styles_are_equivalent_and_arguments_override_them(text, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    settings = load_settings(["config=mine.yaml"])
    assert (settings.train.steps, settings.train.learning_rate) == (7, 0.001)
    assert settings.category == ["desert", "forest"]
    assert load_settings(["train.steps=9", "config=mine.yaml"]).train.steps == 9


@hypothesis_settings(max_examples=20, deadline=None)
@given(st.text("${}\\?a:=, ", max_size=8))
@example("${oc.env:HOME}")
@example("caf\udce9")
def test_text_value_is_not_interpreted(text):
    assert load_settings([f"train.caption_prefix={text}"]).train.caption_prefix == text


def test_variant_inherits_every_value_that_it_does_not_set():
    variants = load_settings(["variants.mine.like=placed", "variants.mine.adapter.rank=4"]).variants
    assert variants["mine"].adapter == replace(variants["placed"].adapter, rank=4)
    assert variants["mine"].sampler == variants["placed"].sampler


def test_stored_variant_follows_a_change_to_its_parent():
    save_settings(load_settings(["condition=layout"]))
    adapter = load_settings(["variants.paper.adapter.max_regions=60"]).variants["single-branch"].adapter
    assert (adapter.max_regions, adapter.branch) == (60, "concat")


def test_inheritance_cycle_is_rejected():
    with pytest.raises(UserError, match=r"variants\.b\.like"):
        load_settings(["variants.a.like=b", "variants.b.like=a"])


def test_variant_argument_overrides_the_preset_category_variant():
    settings = load_settings(["preset=paper", "category=desert", "variant=placed"])
    assert [model.name for model in settings.models] == ["desert-placed"]
