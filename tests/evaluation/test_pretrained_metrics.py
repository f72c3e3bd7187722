"""CLIP, NIQE and FID through the real libraries, with weights created by the tests."""

import json

import cv2
import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy.io import savemat
from scipy.linalg import sqrtm

from anchorcomp.config.loader import load_settings
from anchorcomp.evaluation import weights
from anchorcomp.evaluation.metrics.pretrained import (
    compute_frechet_distance,
    load_clip,
    load_inception,
    load_niqe,
)
from anchorcomp.evaluation.suites import EvaluationSample


def create_texture(seed, side=288):
    """Return noise with detail at four scales."""
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.normal(size=(side // n, side // n)), (side, side)) * n**0.5 for n in (1, 2, 4, 8)
    ]
    return np.dstack([(128 + 12 * sum(octaves)).clip(0, 255).astype(np.uint8)] * 3)


def test_clip_score_is_equal_for_named_and_file_weights(tmp_path, monkeypatch):
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 64, "layers": 2},
        "text_cfg": {"width": 16, "heads": 1, "layers": 2},
    }
    for name, quick in (("toy", False), ("toy-quickgelu", True)):
        (tmp_path / f"{name}.json").write_text(json.dumps({**config, "quick_gelu": quick}))
    open_clip.add_model_config(tmp_path)
    torch.manual_seed(0)
    model, _, transform = open_clip.create_model_and_transforms("toy-quickgelu")
    file = tmp_path / "hub/models--us--toy/snapshots" / ("0" * 40) / weights.CLIP_FILE
    file.parent.mkdir(parents=True)
    (file.parents[2] / "refs").mkdir()
    (file.parents[2] / "refs/main").write_text(file.parent.name)
    save_file(model.state_dict(), file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setitem(weights.CLIP_MODELS, "openai", ("toy-quickgelu", "us/toy"))

    def compute_score(*arguments):
        clip_weights = weights.find_paper_weights(
            load_settings(["preset=paper", f"out={tmp_path}", *arguments])
        )["clip_score"]
        return load_clip(clip_weights.path, clip_weights.architecture)(
            create_texture(0), EvaluationSample("sweep", "a lake", "", 0, 0, 0.5)
        ), clip_weights.label

    with torch.no_grad():
        image = model.eval().encode_image(transform(Image.fromarray(create_texture(0)))[None])
        expected = torch.cosine_similarity(image, model.encode_text(open_clip.tokenize("a lake"))).item()
    by_name, label = compute_score()
    assert by_name == pytest.approx(expected, abs=1e-6) and label == "toy-quickgelu, openai"
    assert compute_score(f"evaluate.clip_weights={file}", "evaluate.clip_model=toy-quickgelu")[0] == by_name
    assert compute_score(f"evaluate.clip_weights={file}", "evaluate.clip_model=toy")[0] != pytest.approx(
        by_name, abs=1e-5
    )


def test_niqe_fitted_to_sharp_images_is_higher_for_blurred_images(tmp_path, monkeypatch):
    niqe_arch = pytest.importorskip("pyiqa.archs.niqe_arch", reason="needs `pip install --no-deps pyiqa`")
    assert niqe_arch.default_model_urls["url"] == huggingface_hub.hf_hub_url(
        weights.PYIQA_REPOSITORY, weights.PYIQA_FILES["niqe_weights"][0]
    )

    def load_parameters(mean, covariance):
        savemat(tmp_path / "niqe.mat", {"mu_prisparam": mean, "cov_prisparam": covariance})
        return load_niqe(str(tmp_path / "niqe.mat"))

    blocks, covariance = [], niqe_arch.nancov
    with monkeypatch.context() as patch:  # records the library's features of each block
        patch.setattr(
            niqe_arch, "nancov", lambda features: blocks.append(features[0]) or covariance(features)
        )
        load_parameters(np.zeros(36), np.eye(36))(create_texture(0, 864), None)
    niqe = load_parameters(blocks[0].mean(0).numpy(), np.cov(blocks[0].numpy().T))
    assert (
        0
        < 3 * niqe(create_texture(1, 576), None)
        < niqe(cv2.GaussianBlur(create_texture(1, 576), (0, 0), 1.5), None)
    )


@pytest.mark.parametrize("count", [5, 200], ids=["fewer samples than features", "more"])
def test_frechet_distance_of_an_affine_copy_matches_the_closed_form(count):
    features = np.random.default_rng(0).normal(size=(count, 20))
    features -= features.mean(axis=0)
    expected = 20 * 0.5**2 + (3 - 1) ** 2 * np.trace(np.cov(features.T))
    assert compute_frechet_distance(features, 3 * features + 0.5) == pytest.approx(expected)


def test_frechet_distance_matches_the_matrix_square_root():
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=(count, 6)) @ rng.normal(size=(6, 6)) for count in (50, 80))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * sqrtm(a @ b)).real
    assert compute_frechet_distance(first, second) == pytest.approx(expected)


@pytest.mark.full_size
def test_inception_loads_the_given_file_without_downloading(tmp_path, monkeypatch):
    inception = pytest.importorskip("pyiqa.archs.inception")
    monkeypatch.setattr(inception, "load_pretrained_network", lambda *_: None)
    state = inception.fid_inception_v3().state_dict()
    for name, value in state.items():
        if name.startswith("Mixed_7c") and ".bn." in name and name.endswith(("weight", "bias")):
            value.fill_(0.25 * name.endswith("bias"))
    torch.save(state, tmp_path / "inception.pth")
    monkeypatch.setattr(inception, "load_pretrained_network", lambda *_: pytest.fail("It would download."))
    features = load_inception(str(tmp_path / "inception.pth"))([np.zeros((32, 64, 3), np.uint8)])
    assert features.shape == (1, 2048) and features == pytest.approx(0.25)
