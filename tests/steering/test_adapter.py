import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import UNet2DConditionModel
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from anchorcomp.composition.types import Anchor, Composition, Layout
from anchorcomp.conditions import get_condition
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.model.base import Base
from anchorcomp.model.families.sd1 import StableDiffusion
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.branches import compute_attention
from anchorcomp.steering.injection import AdaptedDenoiser
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.training.datasets import DenoisingExample, DenoisingLoss
from anchorcomp.utils.errors import UserError
from tests.tensors import create_generator, encode_compositions
from tests.tiny_bases import FLOW_FAMILIES

BANDS = AdapterSettings(frequencies=4, places=[-0.2, 0.2])
RESIDUAL = AdapterSettings(branch="residual", places=[-0.2, 0.2], lora_rank=0, sites=[0.5, 1.0])
CPU, TIMESTEPS = torch.device("cpu"), torch.tensor([500])


@pytest.fixture(scope="module")
def base(base_of):
    return Base(str(base_of()), CPU)


def create_model(base, settings):
    denoiser = base.load_denoiser()
    torch.manual_seed(0)
    adapter = Adapter(
        get_condition("horizon", settings), AdapterShapes.from_denoiser(base.family, denoiser, settings)
    )
    adapter.initialize_from_base(denoiser, base.encode_prompt)
    return AdaptedDenoiser(base.family, denoiser, adapter, CPU).eval()


def create_latents(base, denoiser):
    return torch.randn(1, base.family.get_latent_channels(denoiser), 4, 6, generator=create_generator())


def predict(base, model, height, is_conditioned=True):
    inputs = encode_compositions(model.adapter.condition, Composition(Anchor(height, 0.9, 0.3, 0.15)))
    latents, prompts = create_latents(base, model.denoiser), base.encode_prompt(["desert"])
    return model(latents, TIMESTEPS, prompts, inputs, torch.tensor([is_conditioned]))


def predict_without_adapter(base, denoiser):
    return base.family.predict(
        denoiser, create_latents(base, denoiser), TIMESTEPS, base.encode_prompt(["desert"])
    )


def test_every_branch_starts_as_the_best_rank_8_copy_of_its_text_weights(base):
    model = create_model(base, BANDS)
    assert len(model.adapter.shapes.attention) == 4
    for name in model.adapter.shapes.attention:
        for projection in ("to_k", "to_v"):
            branch = model.adapter.layers.get_submodule(f"{name}.attention.{projection}")
            text_weight = model.denoiser.get_submodule(f"{name}.{projection}").weight
            residual = torch.linalg.matrix_norm(text_weight - branch.up.weight @ branch.down.weight)
            torch.testing.assert_close(residual, torch.linalg.svdvals(text_weight)[8:].norm())


@pytest.mark.parametrize("settings", [BANDS, AdapterSettings(), RESIDUAL])
def test_a_dropped_condition_leaves_the_base_unchanged(base, settings):
    model = create_model(base, settings)
    for name in model.adapter.shapes.residual:
        model.adapter.layers.get_submodule(name).residual.up.detach().normal_()
    expected = predict_without_adapter(base, base.load_denoiser())
    torch.testing.assert_close(predict(base, model, 0.3, is_conditioned=False), expected)
    assert (predict(base, model, 0.3) - predict(base, model, 0.7)).abs().max() > 1e-4


def test_the_concat_branch_follows_the_anchor(base):
    model = create_model(base, AdapterSettings(branch="concat"))
    assert (predict(base, model, 0.3) - predict(base, model, 0.7)).abs().max() > 1e-4


@pytest.mark.parametrize(("settings", "varies"), [(BANDS, True), (AdapterSettings(), False)])
def test_only_tokens_with_regions_add_different_values_to_different_rows(base, settings, varies):
    model = create_model(base, settings)
    predict(base, model, 0.5)
    layer = model.denoiser.down_blocks[0].attentions[0].transformer_blocks[0].attn2
    (output,) = layer(torch.ones(1, 4 * 6, 16), base.encode_prompt(["desert"]).tokens)
    assert bool((output[0] - output[-1]).abs().max() > 1e-4) == varies


@pytest.mark.parametrize("has_regions", [True, False])
def test_padding_tokens_take_no_attention(has_regions):
    outputs, composition = [], Composition(layout=Layout(np.array([[1, 2, 2]], np.uint8), ("sky", "sea")))
    for max_regions in (2, 30):
        torch.manual_seed(0)
        settings = AdapterSettings(rank=0, regions=has_regions, max_regions=max_regions)
        adapter = Adapter(
            get_condition("layout", settings, ["sky", "sea"]), AdapterShapes(16, 4, attention={"a": 8})
        )
        inputs = encode_compositions(adapter.condition, composition)
        control = adapter.compute_control(inputs, torch.tensor([True]), [(8, 8)], torch.float32)
        outputs.append(
            compute_attention(torch.ones(1, 64, 8), *control.attention["a"], control.attention_bias[64], 2)
        )
    torch.testing.assert_close(*outputs)
    assert torch.allclose(outputs[0][:, 0], outputs[0][:, -1]) != has_regions


def test_the_encoder_ignores_autocast():
    adapter = Adapter(get_condition("horizon", AdapterSettings(branch="concat")), AdapterShapes(32, 4))
    inputs = encode_compositions(adapter.condition, Composition(Anchor(0.333, 0.9, 0.3, 0.15)))
    with torch.autocast("cpu", torch.bfloat16):
        control = adapter.compute_control(inputs, torch.tensor([True]), [(8, 8)], torch.bfloat16)
    assert torch.equal(control.tokens, adapter.encoder(inputs))


def test_the_lora_equals_pefts(base):
    model, unet = create_model(base, AdapterSettings(branch="none", lora_rank=4)), base.load_denoiser()
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    unet.add_adapter(LoraConfig(r=4, lora_alpha=16, target_modules=targets, init_lora_weights=False))
    lora = {name: tensor for name, tensor in unet.state_dict().items() if ".lora_" in name}
    untrained = predict(base, model, 0.3)
    model.adapter.load_weights({f"layers.{name.replace('.default', '')}": lora[name] for name in lora}, "")
    torch.testing.assert_close(
        predict(base, model, 0.3), predict_without_adapter(base, unet), atol=1e-4, rtol=0
    )
    assert not torch.allclose(predict(base, model, 0.3), untrained, atol=1e-3)


@pytest.mark.parametrize("family", ["sd1", *FLOW_FAMILIES])
def test_training_lowers_the_loss_with_gradient_checkpointing(base_of, family):
    base = Base(str(base_of(family)), CPU)
    model = create_model(base, RESIDUAL).train()
    model.denoiser.enable_gradient_checkpointing()
    optimizer, losses = torch.optim.Adam(model.adapter.parameters(), 1e-2), []
    for _ in range(5):
        losses.append((predict(base, model, 0.3) - 1).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert all(parameter.grad.any() for parameter in model.adapter.parameters())
    assert all(parameter.grad is None for parameter in model.denoiser.parameters())


def test_gradient_checkpointing_keeps_the_gradients_of_preserve_ground(base):
    def compute_gradients(*, use_checkpointing):
        model = create_model(base, RESIDUAL).train()
        if use_checkpointing:
            model.denoiser.enable_gradient_checkpointing()
        inputs = encode_compositions(model.adapter.condition, Composition(Anchor(0.3, 0.9, 0.3, 0.15)))
        latents, prompts = create_latents(base, model.denoiser), base.encode_prompt(["desert"])
        batch = DenoisingExample(
            latents, latents.flip(3), torch.tensor([0.5]), prompts, inputs, torch.tensor([True]), None
        )
        DenoisingLoss(model, model.schedule, 0, preserve_ground=0.95)(batch).backward()
        return [parameter.grad for parameter in model.adapter.parameters()]

    expected = compute_gradients(use_checkpointing=False)
    assert any(gradient.any() for gradient in expected)
    torch.testing.assert_close(compute_gradients(use_checkpointing=True), expected)


def test_the_papers_adapter_has_the_published_parameter_counts(shared):
    with torch.device("meta"):
        unet = UNet2DConditionModel.from_config(
            UNet2DConditionModel.load_config(shared / "model-configs/sd15/unet")
        )
        shapes = AdapterShapes.from_denoiser(StableDiffusion({}, {}), unet, AdapterSettings())
        weights = Adapter(get_condition("horizon"), shapes).get_weights()
    counts = [
        sum(weight.numel() for name, weight in weights.items() if part in name)
        for part in ("encoder.", ".attention.", ".lora_", "")
    ]
    assert counts == [233_472, 396_288, 3_188_736, 3_818_496]


def test_weights_that_do_not_fit_are_refused_with_counts(base):
    adapter = create_model(base, BANDS).adapter
    weights = adapter.get_weights()
    weights["unknown"] = weights.pop("encoder.norm.bias")
    weights["encoder.norm.weight"] = torch.zeros(3)
    with pytest.raises(UserError, match="1 missing, 1 unexpected, 1 of another shape"):
        adapter.load_weights(weights, "")


@pytest.mark.parametrize(
    ("kind", "missing_key"),
    [
        *(("placed", key) for key in ("lora_A", "lora_B", "attention.to_v", "encoder.mlp", "skyline_prior")),
        ("residual", "residual.up"),
    ],
)
def test_an_adapter_that_lacks_a_tensor_is_refused(adapter_of, tmp_path, kind, missing_key):
    path = shutil.copytree(adapter_of(kind), tmp_path / "adapter") / "adapter.safetensors"
    weights = load_file(path)
    del weights[next(name for name in weights if missing_key in name)]
    save_file(weights, path)
    with pytest.raises(UserError, match="is damaged"):
        PretrainedAdapter.load(path.parent)


def test_a_truncated_or_newer_adapter_is_refused_by_name(adapter_of, tmp_path):
    path = shutil.copytree(adapter_of(), tmp_path / "adapter") / "adapter.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"adapter\.safetensors is damaged"):
        PretrainedAdapter.load(path.parent)
    path.with_suffix(".json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="version 99"):
        PretrainedAdapter.load(path.parent)
