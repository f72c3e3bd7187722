import json

import numpy as np
import pytest
import torch

from anchorcomp.comfy.__main__ import main
from anchorcomp.comfy.inputs import (
    build_compositions,
    list_adapters,
    read_layouts,
    read_references,
    read_subjects,
)
from anchorcomp.compose.loading import load_adapter
from anchorcomp.composition.types import Box
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.utils.errors import UserError


@pytest.fixture(scope="module")
def adapter(adapter_of):
    return load_adapter(adapter_of())


def test_each_reference_of_a_batch_gives_a_horizon(adapter):
    scene = render_scene("desert", 3, (256, 192)).image
    shift = len(scene) // 8
    images = torch.from_numpy(np.stack([scene[:-shift], scene[shift:]])) / 255
    low, high = build_compositions(adapter, 0.9, "", read_references(images), [], [])
    assert low.anchor.horizon_y - high.anchor.horizon_y == pytest.approx(1 / 7, abs=0.03)
    assert low.outline is not None


def test_reference_without_a_horizon_is_named():
    with pytest.raises(UserError, match="No horizon was detected in reference image 1"):
        read_references(torch.zeros(1, 64, 96, 3))


def test_skyline_replaces_the_horizon_and_takes_a_tilt(adapter, adapter_of):
    [composition] = build_compositions(
        load_adapter(adapter_of("residual")), 0.333, "", [], [], [], tilt=-4, skyline=" 0.8, 0.4 "
    )
    assert (composition.anchor.horizon_y, composition.tilt) == pytest.approx((0.6, -4))
    assert composition.outline[[0, -1]] == pytest.approx([0.8, 0.4], abs=0.01)
    with pytest.raises(UserError, match="tilt"):
        build_compositions(load_adapter(adapter_of("paper")), 0.5, "", [], [], [], tilt=3)
    with pytest.raises(UserError, match="Clear `skyline`"):
        build_compositions(adapter, 0.5, "", [object()], [], [], skyline="0.5,0.6")


def test_files_and_directories_are_listed_at_any_depth(adapter_of, tmp_path):
    root = tmp_path / "models [1]"
    (root / "flux").mkdir(parents=True)
    (root / "flux/sea.safetensors").touch()
    (root / "notes.txt").touch()
    (root / "linked").symlink_to(adapter_of())
    assert list_adapters([root, tmp_path / "absent"]) == {
        "flux/sea.safetensors": root / "flux/sea.safetensors",
        "linked": root / "linked",
    }


def test_horizon_0_is_left_to_the_model(adapter):
    assert build_compositions(adapter, 0, " ", [], [], [])[0].anchor is None


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_subject_is_the_bounding_box_of_bright_pixels(channels):
    images = torch.zeros(2, 10, 20, channels)
    images[0, 2:6, 10:15] = 1
    assert read_subjects(images[:1]) == [Box.from_edges(0.5, 0.2, 0.75, 0.6)]
    with pytest.raises(UserError, match="subject_image 2 is all dark"):
        read_subjects(images)


def test_incompatible_inputs_are_rejected(adapter):
    box = Box(0.5, 0.5, 0.2, 0.2)
    with pytest.raises(UserError, match=r"\[batch, height, width, channels\]"):
        read_subjects(torch.ones(1, 3, 64, 64))
    with pytest.raises(UserError, match="not trained to place a layout"):
        read_layouts(torch.ones(1, 8, 8, 3), "", adapter)
    with pytest.raises(UserError, match="not trained to place a subject"):
        build_compositions(adapter, 0.5, "", [], [box], [])
    with pytest.raises(UserError, match=r"\[2, 3\] images"):
        build_compositions(adapter, 0.5, "", [None] * 3, [box] * 2, [])


def test_installation_writes_only_the_node_and_its_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["anchorcomp.comfy", str(tmp_path)])
    with pytest.raises(SystemExit):
        main()
    assert "has no custom_nodes" in capsys.readouterr().err
    (tmp_path / "custom_nodes").mkdir()
    main()
    entry, example = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert entry == tmp_path / "custom_nodes/anchorcomp-node/__init__.py"
    assert "AnchorcompCompose" in {node["type"] for node in json.loads(example.read_text())["nodes"]}
