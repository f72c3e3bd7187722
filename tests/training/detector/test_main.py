import numpy as np
import pytest
import timm
import torch
from PIL import Image

from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.detectors.assets import PACKAGED_WEIGHTS
from anchorcomp.detectors.skyline import SIZE, SkylineDetector
from anchorcomp.training.detector import networks
from anchorcomp.training.detector.__main__ import main
from anchorcomp.training.detector.networks import SkylineNetwork


@pytest.fixture(autouse=True)
def random_backbones(monkeypatch):
    monkeypatch.setattr(networks, "_load_backbone", timm.create_model)


def test_opencv_runs_the_exported_network_as_torch_does(tmp_path):
    torch.manual_seed(0)
    network, pixels = SkylineNetwork(), torch.rand(2, 3, SIZE, SIZE)
    for _ in range(3):
        network(pixels)  # moves the batch norms' statistics, which the export folds in
    network.export_onnx(tmp_path / "net.onnx")
    exported = SkylineDetector(tmp_path / "net.onnx")._network
    exported.setInput(pixels[:1].numpy())
    np.testing.assert_allclose(exported.forward(), network(pixels[:1]).detach(), atol=1e-4)


def test_packaged_weights_load_into_a_network_that_computes_the_same_in_training_mode():
    scenes = np.stack([render_scene("desert", seed, (SIZE, SIZE)).image for seed in range(4)])
    pixels, network = torch.from_numpy(scenes).permute(0, 3, 1, 2) / 255, SkylineNetwork()
    network.load_onnx(PACKAGED_WEIGHTS["skyline"], pixels)
    packaged = SkylineDetector(PACKAGED_WEIGHTS["skyline"])._network
    packaged.setInput(pixels[:1].numpy())
    expected = packaged.forward()
    np.testing.assert_allclose(network.eval()(pixels[:1]).detach(), expected, atol=0.01)
    assert np.abs(network.train()(pixels)[:1].detach().numpy() - expected).mean() < 0.2


def test_commands_train_weights_that_load(tmp_path, small_base):
    for directory in ("images", "sky", "annotations", "unlabelled"):
        (tmp_path / directory).mkdir()
    rows = ["file,source,natural,sequence"]
    for seed in range(8):
        scene = render_scene("desert", seed, (64, 32))
        Image.fromarray(scene.image).save(tmp_path / f"images/{seed}.jpg")
        Image.fromarray(np.arange(32)[:, None] < 32 * scene.skyline).save(tmp_path / f"sky/{seed}.png")
        rows.append(f"{seed}.jpg,rendered,{seed % 2},")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    (tmp_path / "annotations/stuff_val.json").write_text(
        '{"categories": [], "annotations": [], "images": []}'
    )
    Image.fromarray(render_scene("forest", 0, (64, 32)).image).save(tmp_path / "unlabelled/photo.jpg")

    common = [f"--skylines={tmp_path}", f"--coco={tmp_path}", "--seconds=1e-9", "--batch=2", "--drawn=5"]
    weights = tmp_path / "skyline.onnx"
    teacher = tmp_path / "teacher.safetensors"
    main(["teacher", *common, f"--out={teacher}"])
    main(
        [
            "skyline",
            *common,
            f"--teacher={teacher}",
            f"--unlabelled={tmp_path}/unlabelled",
            f"--out={weights}",
        ]
    )
    tuned = tmp_path / "tuned.onnx"
    options = [f"--init={weights}", f"--vae={small_base}", f"--unlabelled={tmp_path}/unlabelled"]
    main(["skyline", *common, *options, f"--out={tuned}"])
    assert tuned.read_bytes() != weights.read_bytes()
    assert 0 <= SkylineDetector(tuned)(scene.image).anchor.horizon_y <= 1
