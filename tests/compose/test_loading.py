import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from anchorcomp.compose.artist import Artist
from anchorcomp.compose.loading import build_composition, load_adapter
from anchorcomp.compose.orders import Order
from anchorcomp.utils.errors import UserError


@pytest.fixture
def hub_requests(adapter_of, monkeypatch, tmp_path):
    """The download requests to a mock hub that holds one adapter."""
    requests = []

    def download_snapshot(name, allow_patterns, local_files_only):
        requests.append((name, allow_patterns))
        if name != "ansel/thirds":
            raise FileNotFoundError(name)
        return str(adapter_of())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return requests


@pytest.fixture
def moved_adapter(adapter_of, base_of, tmp_path):
    """An adapter whose experiment has moved from the recorded path."""
    directory = shutil.copytree(adapter_of(), tmp_path / "moved/adapters/mixed-placed")
    shutil.copytree(base_of(), tmp_path / "moved/base")
    config = json.loads((directory / "adapter.json").read_text())
    (directory / "adapter.json").write_text(json.dumps(config | {"base": str(tmp_path / "gone/base")}))
    return directory


def test_hub_name_downloads_only_json_and_safetensors_and_is_recorded(hub_requests):
    (result,) = Artist("ansel/thirds").draw(Order(prompt="ocean", horizon=0.5, steps=1))
    assert hub_requests == [("ansel/thirds", ["adapter.json", "adapter.safetensors"])]
    assert result.metadata.adapter == "ansel/thirds"
    with pytest.raises(UserError, match="ansel/halves is not a directory here, and could not be downloaded"):
        load_adapter("ansel/halves")


def test_mistyped_directory_is_not_requested_from_the_hub(hub_requests, moved_adapter):
    with pytest.raises(UserError, match="adapter=moved/adaptors does not exist"):
        load_adapter("moved/adaptors")
    with pytest.raises(UserError, match="Name one: moved/adapters/mixed-placed"):
        load_adapter("moved")
    assert hub_requests == []


def test_moved_base_is_found_only_with_the_same_weights(moved_adapter, base_of):
    base = moved_adapter.parents[1] / "base"
    assert Artist(moved_adapter).base_source == str(base)
    weights = base / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(UserError, match=r"now holds other weights\. Name the base with --base"):
        Artist(moved_adapter)
    assert Artist(moved_adapter, str(base)).base_source == str(base)
    with pytest.raises(UserError, match="this base is Stable Diffusion XL"):
        Artist(moved_adapter, str(base_of("sdxl")))


def test_archived_adapter_finds_its_base(moved_adapter, adapter_of):
    archived = shutil.copytree(adapter_of(), moved_adapter.parents[1] / "training/earlier/result")
    assert Artist(archived).base_source == str(moved_adapter.parents[1] / "base")


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        ("lora", {"horizon": 0.3}, "A LoRA alone carries no control"),
        ("placed", {"layout": "mask.png"}, "condition=layout"),
        ("layout", {"horizon": 0.3}, "It follows a layout"),
        ("layout", {"layout": [("skye", "centre")]}, "Did you mean sky"),
        ("layout", {"layout": ["sky"]}, "pairs such as"),
        ("layout", {"legend": "legend.txt"}, "Give the layout too"),
    ],
)
def test_untrained_parts_are_rejected(adapter_of, kind, keywords, message):
    with pytest.raises(UserError, match=message):
        build_composition(load_adapter(adapter_of(kind)), **keywords)


def test_loading_keeps_the_global_random_state(adapter_of):
    directory, before = adapter_of(), torch.get_rng_state()
    Artist(directory)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_bf16_is_close_to_float32(adapter_of, family):
    order = Order(prompt="ocean", horizon=0.3)
    float32_image, bf16_image = (
        Artist(adapter_of("placed", family), precision=precision).draw(order)[0].picture.astype(int)
        for precision in ("fp32", "bf16")
    )
    assert 0 < np.abs(float32_image - bf16_image).mean() < 2
