"""The skyline network, which is packaged as ONNX, and the larger teacher that labels photos for it."""

from pathlib import Path
from typing import Any

import onnx
import timm
import torch
from onnx.numpy_helper import to_array
from torch import Tensor, nn
from torch.nn import functional as F

from anchorcomp.composition.types import SKYLINE_COLUMNS
from anchorcomp.detectors.evaluator import SkyMapDecoder, create_conv_block
from anchorcomp.detectors.skyline import SIZE
from anchorcomp.utils.errors import require
from anchorcomp.utils.hub import Download

ENCODER_NAME = "mobilenetv3_small_100.lamb_in1k"
TEACHER_NAME = "convnext_tiny.fb_in22k"
TEACHER_SIZE = 192
_MEAN, _STD = 0.45, 0.225  # of ImageNet's pixels


def _load_backbone(name: str, **options: Any) -> Any:
    """Return the timm model `name` with its pretrained weights, downloading them if necessary."""
    download = Download(
        "backbone", f"timm/{name}", ["model.safetensors"], "Detector training starts from it."
    )
    path = download.fetch(lambda: download.find_directory(*download.files)) / download.files[0]
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": str(path)}, **options)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = create_conv_block(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class SkylineNetwork(nn.Module):
    """A U-Net on MobileNet's first layers, with a receptive field that separates sky from reflections."""

    def __init__(self) -> None:
        super().__init__()
        encoder = _load_backbone(ENCODER_NAME)
        blocks = encoder.blocks
        self.stages = nn.ModuleList(
            [
                nn.Sequential(encoder.conv_stem, encoder.bn1),
                blocks[0],
                blocks[1],
                nn.Sequential(blocks[2], blocks[3]),
                nn.Sequential(blocks[4][0], ResidualBlock(96)),
            ]
        )
        self.decoder = SkyMapDecoder((16, 16, 24, 48, 96))

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the sky maps of `pixels`, [B, 3, SIZE, SIZE] in 0..1."""
        levels = [(pixels - _MEAN) / _STD]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return self.decoder(levels[1:])

    def export_onnx(self, path: Path) -> None:
        example = torch.zeros(1, 3, SIZE, SIZE)
        # The newer exporter writes this machine's source paths into the file.
        torch.onnx.export(self.cpu().eval(), (example,), path, opset_version=13, dynamo=False)

    @torch.no_grad()
    def load_onnx(self, path: Path, pixels: Tensor) -> None:
        """Load a file of `export_onnx`, in which each batch normalization is folded into its convolution.

        The statistics of the batch `pixels` unfold them, so that training mode computes nearly the same.
        """
        graph = onnx.load(path).graph
        tensors = {tensor.name: torch.tensor(to_array(tensor)) for tensor in graph.initializer}
        # The exporter stores equal tensors once.
        tensors |= {
            node.output[0]: tensors[node.input[0]] for node in graph.node if node.op_type == "Identity"
        }
        stored = [[tensors[name] for name in node.input[1:]] for node in graph.node if node.op_type == "Conv"]
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
        require(
            len(stored) == sum(isinstance(layer, nn.Conv2d) for layer in layers),
            f"{path} has {len(stored)} convolutions, so it is not a skyline network.",
        )
        folded: list[Tensor] = []  # the scale and bias that the next batch normalization has to apply

        def load_layer(layer: Any, inputs: tuple[Tensor]) -> None:
            if isinstance(layer, nn.BatchNorm2d):
                (scale, bias), (variance, mean) = folded, torch.var_mean(inputs[0], (0, 2, 3))
                state = {"running_mean": mean, "running_var": variance, "bias": scale * mean + bias}
                layer.load_state_dict(
                    {**state, "weight": scale * (variance + layer.eps).sqrt()}, strict=False
                )
                return
            weight, bias = stored.pop(0)
            if layer.bias is None:
                folded[:] = weight.flatten(1).norm(dim=1).clamp_min(1e-8), bias
                layer.weight.copy_(weight / folded[0][:, None, None, None])
            else:
                layer.load_state_dict({"weight": weight, "bias": bias})

        hooks = [layer.register_forward_pre_hook(load_layer) for layer in layers]
        self.eval()(pixels)  # runs the layers in the order of the graph
        for hook in hooks:
            hook.remove()


class Teacher(nn.Module):
    """A head on a backbone that stays frozen, because a few hundred labelled photos would overfit it."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = _load_backbone(TEACHER_NAME, features_only=True).requires_grad_(False)
        widths = (24, 48, 96, 96)
        self.project = nn.ModuleList(map(create_conv_block, (96, 192, 384, 768), widths, (1, 1, 1, 1)))
        self.context = ResidualBlock(widths[-1])
        self.decoder = SkyMapDecoder(widths)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the sky maps of `pixels`, [B, 3, TEACHER_SIZE, TEACHER_SIZE] in 0..1."""
        levels = []
        for level, features in enumerate(self.backbone((pixels - _MEAN) / _STD)):
            normalized = F.layer_norm(features.movedim(1, -1), [features.shape[1]]).movedim(-1, 1)
            levels.append(
                F.interpolate(self.project[level](normalized), SKYLINE_COLUMNS >> level, mode="bilinear")
            )
        return self.decoder([*levels[:-1], self.context(levels[-1])])
