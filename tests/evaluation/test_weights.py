import huggingface_hub
import open_clip
import pytest

from anchorcomp.config.loader import load_settings
from anchorcomp.evaluation import weights
from anchorcomp.utils.errors import UserError

DINOV2 = "facebook/dinov2-small"


@pytest.fixture
def create_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return lambda *arguments: load_settings([f"out={tmp_path}", *arguments])


@pytest.mark.parametrize("tag", weights.CLIP_MODELS)
def test_named_clip_weights_match_open_clips_source_and_activation(tag):
    architecture, repository = weights.CLIP_MODELS[tag]
    listed = open_clip.get_pretrained_cfg("ViT-B-32", tag)
    assert listed["hf_hub"] == f"{repository}/"
    assert open_clip.get_model_config(architecture).get("quick_gelu") == listed.get("quick_gelu")


def test_only_required_weights_are_reported_missing(create_settings):
    assert weights.check_weights(create_settings("preset=demo")) == []
    [evaluator] = weights.check_weights(create_settings("preset=mini"))
    assert DINOV2 in evaluator and "anchorcomp prefetch" in evaluator
    assert len(weights.check_weights(create_settings("preset=paper"))) == 3


def test_baseline_fid_and_subject_detector_weights_are_checked(create_settings):
    problems = " ".join(
        weights.check_weights(create_settings("preset=mask-paper", "generate.gligen=some/gligen"))
    )
    assert "generate.gligen=some/gligen is not downloaded" in problems and "NIQE" not in problems
    assert weights.find_paper_weights(create_settings("preset=mask-paper"))[weights.FID].problem in problems
    assert weights.check_weights(create_settings("preset=subject")) == []
    [detector] = weights.check_weights(create_settings("preset=subject", "scenes.count=0"))
    assert "subject.detector=facebook/detr-resnet-50" in detector


def test_failed_download_does_not_stop_the_others(create_settings, monkeypatch):
    attempts = []

    def download(repository, *, allow_patterns, local_files_only):
        if local_files_only:
            raise FileNotFoundError(repository)
        attempts.append(repository)
        raise OSError("refused")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match=f"{DINOV2} .* could not be downloaded"):
        weights.fetch_weights(create_settings("preset=paper"))
    assert weights.CLIP_MODELS["openai"][1] in attempts


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (f"evaluate.clip_weights={__file__}", "activation.*evaluate.clip_model=ViT-B-32-quickgelu"),
        ("evaluate.clip_weights=open_ai", "Did you mean openai"),
        ("evaluate.niqe_weights=absent.mat", "absent.mat is not a file"),
    ],
)
def test_invalid_weight_settings_are_rejected(create_settings, argument, message):
    with pytest.raises(UserError, match=message):
        weights.find_paper_weights(create_settings("preset=paper", argument))
