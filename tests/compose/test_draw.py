import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionImg2ImgPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from safetensors.torch import load_file, save_file

import anchorcomp
from anchorcomp.compose.artist import Artist
from anchorcomp.compose.loading import load_adapter, resolve_order
from anchorcomp.compose.measurement import measure_image
from anchorcomp.compose.orders import Order
from anchorcomp.compose.reference import Reference
from anchorcomp.data.images import is_overlay
from anchorcomp.data.synthetic.scenes import render_scene
from anchorcomp.model.base import Base
from anchorcomp.refine.upscaler import Upscaler
from anchorcomp.sampling.metadata import read_metadata, write_image
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.errors import UserError
from tests.tensors import create_generator

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/version-0.2.0"

pytestmark = pytest.mark.usefixtures("change_directory")


@pytest.fixture
def local_arguments(adapter_of, base_of):
    """Copy an adapter, its base and a base with other weights into the working directory."""
    shutil.copytree(adapter_of(), "adapters/placed")
    shutil.copytree(base_of(), "base")
    weights = shutil.copytree(base_of(), Path("tuned")) / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: tensor * 0.9 for name, tensor in load_file(weights).items()}, weights)
    return "ocean --adapter adapters/placed --seed 1 --horizon 0.3 --steps 1"


def read_pixels(path):
    return np.array(Image.open(path)).astype(int)


def measure_horizon(path):
    return measure_image(Image.open(path)).horizon


@pytest.mark.parametrize(
    ("kind", "arguments", "size"),
    [
        ("placed", "--horizon 0.333 --width 51 --height 75 --strength 0.7 --lora-strength 0.5", (51, 75)),
        ("paper", "--horizon middle --guidance 4 --anchor-guidance 2 --negative-prompt painting", (64, 32)),
        ("subject", "--subject upper-right --aspect 1:1 --steps 2", (45, 45)),
        ("layout", "--layout mask.png --legend colours.txt", (64, 32)),
        ("placed", "--like photo.png", (64, 32)),
        ("residual", "--horizon 0.3 --scheduler euler-a --dtype bfloat16 --device cpu", (64, 32)),
    ],
)
def test_image_is_reproduced_from_its_record_alone(run_draw, run_command, kind, arguments, size):
    mask = Image.new("RGB", (40, 30), "blue")
    mask.paste("red", (0, 0, 40, 12))
    mask.save("mask.png")
    Path("colours.txt").write_text("#ff0000 sky\n#0000ff sea\n")
    Image.fromarray(render_scene("desert", 3, (256, 192)).image).save("photo.png")
    assert run_draw(f"{arguments} --out kept/first.png", kind)[0] == 0
    for name in ("mask.png", "colours.txt", "photo.png"):
        Path(name).unlink()
    status, output = run_command("--again kept/first.png")
    assert (status, Image.open("picture.png").size) == (0, size)
    assert np.array_equal(read_pixels("picture.png"), read_pixels("kept/first.png"))
    assert "It is identical" in output
    assert run_command("--again kept/first.png --out kept/second.png")[0] == 0
    assert read_metadata(Path("kept/second.png")) == read_metadata(Path("kept/first.png"))


def test_single_file_base_is_used_and_recorded(run_command, adapter_of, base_of):
    directory = shutil.copytree(base_of("qwen-image"), Path("model"))
    (directory / "transformer/diffusion_pytorch_model.safetensors").rename(directory / "tuned.safetensors")
    arguments = f"--adapter {adapter_of('residual', 'qwen-image')} --base model/tuned.safetensors --steps 1"
    assert run_command(f"ocean --horizon 0.3 {arguments}")[0] == 0
    assert read_metadata(Path("picture.png"))["base"] == "./model/tuned.safetensors"
    assert "It is identical" in run_command("--again picture.png --out again.png")[1]


@pytest.mark.parametrize("family", ["sd1", "flux2"])
def test_initial_image_sets_the_shape_and_is_needed_again(run_command, adapter_of, family):
    arguments = f"ocean --adapter {adapter_of('residual', family)} --seed 1 --horizon 0.3 --scheduler unipc"
    for name, colour in (("first", "navy"), ("second", "gold")):
        Image.new("RGB", (50, 100), colour).save(f"{name}.jpg")
        assert run_command(f"{arguments} --image {name}.jpg --image-strength 0.7 --out {name}.png")[0] == 0
    assert Image.open("first.png").size == (32, 64)
    assert not np.array_equal(read_pixels("first.png"), read_pixels("second.png"))
    Path("first.jpg").rename("moved.jpg")
    assert "Name it with --image" in run_command("--again first.png")[0]
    assert "It is identical" in run_command("--again first.png --image moved.jpg")[1]


def test_initial_image_starts_where_the_stock_pipeline_does(adapter_of, pipe_of):
    pipe, artist = StableDiffusionImg2ImgPipeline.from_pipe(pipe_of()), Artist(adapter_of("paper"))
    Image.fromarray(render_scene("desert", 3, (64, 32)).image).save("start.png")
    latents = artist.sampler.base.encode_image(np.array(Image.open("start.png")))[:1]
    anchorcomp.attach(pipe, adapter_of("paper"), recommended=True)
    options = {"horizon": 0.3, "num_inference_steps": 4, "strength": 0.5, "generator": create_generator(1)}
    (expected,) = pipe("ocean", image=latents, **options).images
    order = Order(prompt="ocean", seed=1, horizon=0.3, steps=4, image="start.png", image_strength=0.5)
    assert np.abs(artist.draw(order)[0].picture - np.array(expected, int)).max() <= 1


@pytest.mark.parametrize(("family", "layers"), [("sd1", ["to_q"]), ("flux2", ["to_v", "proj_out"])])
def test_loras_are_merged_with_their_scales_and_recorded(run_command, adapter_of, pipe_of, family, layers):
    pipe, adapter = pipe_of(family), adapter_of("residual", family)
    name = "unet" if family == "sd1" else "transformer"
    getattr(pipe, name).add_adapter(
        LoraConfig(r=2, lora_alpha=2, target_modules=layers, init_lora_weights=False)
    )
    weights = get_peft_model_state_dict(getattr(pipe, name))
    save_file({f"{name}.{key}": tensor for key, tensor in weights.items()}, "style.safetensors")
    arguments = f"ocean --adapter {adapter} --seed 1 --horizon 0.3"
    run_command(f"{arguments} --lora style.safetensors:0.25 --lora style.safetensors:0.75 --out first.png")
    anchorcomp.attach(pipe, adapter, recommended=True)
    (expected,) = pipe(prompt="ocean", horizon=0.3, generator=create_generator(1)).images
    assert np.abs(read_pixels("first.png") - np.array(expected)).max() <= 1
    run_command(arguments)
    assert np.abs(read_pixels("first.png") - read_pixels("picture.png")).max() > 1
    assert "It is identical" in run_command("--again first.png --overwrite")[1]
    save_file({"other.lora_A.weight": torch.zeros(2, 2)}, "style.safetensors")
    assert "does not fit this base" in run_command("--again first.png --overwrite")[0]


def test_unavailable_device_is_rejected(run_draw):
    assert "device=cuda:99 is not available" in run_draw("--horizon 0.3 --device cuda:99")[0]
    assert "device=gpu is not valid" in run_draw("--horizon 0.3 --device gpu")[0]


def test_saved_result_is_reproduced(run_command, adapter_of):
    Artist(adapter_of()).draw(Order(prompt="ocean", horizon=0.3, steps=1))[0].save("saved.png")
    assert "It is identical" in run_command("--again saved.png")[1]


def test_every_option_changes_the_image(adapter_of):
    artist, images = Artist(adapter_of()), set()
    changes = {
        "horizon": 0.7, "seed": 1, "anchor_strength": 0.5, "lora_strength": 0.5, "steps": 2, "guidance": 4,
        "anchor_guidance": 4, "negative_prompt": "painting",
    }  # fmt: skip
    for change in ({}, *({key: value} for key, value in changes.items())):
        images.add(artist.draw(Order(**{"prompt": "ocean", "horizon": 0.3} | change))[0].picture.tobytes())
    assert len(images) == 1 + len(changes)


def test_progress_counts_the_steps_of_all_images(adapter_of):
    reports = []
    Artist(adapter_of()).draw(
        Order(prompt="", horizon=0.3, count=2, steps=2), lambda *entry: reports.append(entry)
    )
    assert reports == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_replay_with_another_adapter_reports_a_difference(run_draw, run_command, adapter_of):
    run_draw("--horizon 0.3 --out first.png")
    assert "It differs from first.png" in run_command(f"--again first.png --adapter {adapter_of('paper')}")[1]


def test_record_omits_paths_above_the_common_directory(run_command, local_arguments, tmp_path, monkeypatch):
    run_command(f"{local_arguments} --best-of 2 --out kept/first.png")
    record = read_metadata(Path("kept/first.png"))
    assert (record["adapter"], record["base"]) == ("../adapters/placed", "../base")
    assert tmp_path.name not in str(read_metadata(Path("kept/first-sheet.png")))
    monkeypatch.chdir("tuned")
    assert "It is identical" in run_command("--again ../kept/first.png")[1]
    shutil.copy("../kept/first.png", "unet")
    monkeypatch.chdir(tmp_path)
    assert "Name the adapter with --adapter" in run_command("--again tuned/unet/first.png")[0]
    assert "It is identical" in run_command("--again tuned/unet/first.png --adapter adapters/placed")[1]


def test_distant_image_is_reproduced_from_the_working_directory(
    run_command, local_arguments, tmp_path_factory
):
    far = tmp_path_factory.mktemp("far") / "first.png"
    run_command(f"{local_arguments} --out {far}")
    assert read_metadata(far)["adapter"] == "./adapters/placed"
    assert "It is identical" in run_command(f"--again {far}")[1]


def test_another_base_is_reported_and_an_explicit_adapter_selects_its_base(run_command, local_arguments):
    assert "other weights" not in run_command(f"{local_arguments} --base base --out original.png")[1]
    assert "tuned holds other weights" in run_command(f"{local_arguments} --base tuned --out first.png")[1]
    assert "It is identical" in run_command("--again first.png --out same.png")[1]
    assert "was generated on another base" in run_command("--again first.png --adapter adapters/placed")[1]
    assert np.array_equal(read_pixels("picture.png"), read_pixels("original.png"))
    shutil.rmtree("base")
    assert "trained on the base" in run_command("--again first.png --adapter adapters/placed --overwrite")[0]
    Path("tuned").rename("base")
    assert (
        "holds other weights. Name the base with --base" in run_command("--again original.png --overwrite")[0]
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt(), UserError("It failed.")])
def test_best_of_saves_finished_images_when_interrupted(run_draw, horizon_errors, monkeypatch, error):
    horizon_errors |= {1: 0.15, 2: 0.0}
    render_frames = Artist._render_frames

    def fail_third(artist, requests, *args):
        if requests[0].seed == 3:
            raise error
        return render_frames(artist, requests, *args)

    monkeypatch.setattr(Artist, "_render_frames", fail_third)
    assert run_draw("--horizon middle --best-of 4 --width 192")[0] != 0
    saved = {path.name: read_metadata(path)["seed"] for path in Path().iterdir()}
    assert saved == {"picture.png": 2, "picture-2.png": 1}


def test_stale_files_are_reported(run_draw, horizon_errors):
    assert "Unchanged files" not in run_draw("--horizon middle --best-of 3")[1]
    assert "earlier command: picture-3.png\n" in run_draw("--horizon middle --best-of 2 --overwrite")[1]


def test_prompt_after_sweep_is_explained(run_command):
    assert "Put the prompt before --sweep" in run_command("--adapter any --sweep desert")[0]


def test_order_accepts_an_aspect_string_and_rejects_a_photo_path(adapter_of):
    Image.fromarray(render_scene("desert", 3, (256, 192)).image).save("photo.png")
    like = Reference.read("photo.png", 96, 64)
    order = Order(prompt="", like=like, aspect="3:2", height=64)
    assert resolve_order(order, load_adapter(adapter_of())).width == 96
    with pytest.raises(UserError, match=r"Reference\.read"):
        Order(prompt="", like="photo.png")


def test_large_image_is_decoded_in_tiles(adapter_of, monkeypatch):
    artist, sizes = Artist(adapter_of()), []
    artist.sampler.base.vae.decoder.register_forward_pre_hook(
        lambda _, inputs: sizes.append(inputs[0].shape[3])
    )
    monkeypatch.setattr("anchorcomp.model.base.MAX_UNTILED_PIXELS", 64 * 32)
    for width, max_tile_width in ((72, 4), (64, 8)):
        (result,) = artist.draw(Order(prompt="", horizon=0.3, steps=1, width=width, height=32))
        assert (result.picture.shape, max(sizes)) == ((32, width, 3), max_tile_width)


def test_out_of_memory_while_loading_is_explained(run_draw, monkeypatch):
    def raise_oom_error(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Base, "_move_to_device", raise_oom_error)
    assert "out of memory while loading base=" in run_draw("--horizon 0.3")[0]


def test_best_of_ranks_undetected_horizons_last(run_draw, horizon_errors):
    horizon_errors |= {2: 0.15, 3: 0.0, 4: -0.08}
    status, output = run_draw("--horizon middle --best-of 4 --width 192")
    names = ["picture.png", "picture-2.png", "picture-3.png", "picture-4.png"]
    assert (status, [read_metadata(Path(name))["seed"] for name in names]) == (0, [3, 4, 2, 1])
    assert (
        f"picture.png: seed 3, horizon requested 0.500, measured {measure_horizon('picture.png'):.3f}"
        in output
    )
    assert "picture-4.png: seed 1, horizon requested 0.500, none detected" in output
    assert read_metadata(Path("picture-sheet.png"))["labels"] == names


def test_exact_uses_a_later_seed_and_is_reproduced(run_draw, run_command, horizon_errors):
    horizon_errors |= {2: 0.3, 3: 0.04}
    status, output = run_draw("--horizon 0.4 --exact --width 190")
    assert (status, read_metadata(Path("picture.png"))["seed"]) == (0, 3)
    assert Image.open("picture.png").size == (190, 95)
    assert measure_horizon("picture.png") == pytest.approx(0.4, abs=0.005)
    assert "a later seed replaces it" in output
    assert "It is identical" in run_command("--again picture.png --out again.png")[1]


def test_inexact_result_is_reported_and_saved(run_draw, horizon_errors):
    horizon_errors |= {5: 0.3}
    status, output = run_draw("--horizon 0.4 --exact --width 190")
    assert (status, read_metadata(Path("picture.png"))["seed"]) == (1, 5)
    assert "Not exact" in output


def test_sweep_fixes_the_seed_and_its_sheet_is_reproduced(run_draw, run_command):
    assert run_draw("--sweep strength=0,1 --horizon 0.3 --out sheet.png")[0] == 0
    records = [read_metadata(Path(f"sheet-{number}.png")) for number in (1, 2)]
    assert [(entry["seed"], entry["anchor_strength"]) for entry in records] == [(1, 0), (1, 1)]
    assert read_metadata(Path("sheet.png"))["labels"] == ["strength 0", "strength 1"]
    assert "is a contact sheet" in run_command("--again sheet.png --upscale 2")[0]
    assert "It is identical" in run_command("--again sheet.png")[1]
    run_draw("--steps 1 --out two.png --sweep 0.2,middle")
    assert read_metadata(Path("two.png"))["labels"] == ["horizon 0.2", "horizon 0.5"]
    run_draw("--steps 1 --out heights.png --sweep")
    heights = [entry["anchor"]["horizon_y"] for entry in read_metadata(Path("heights.png"))["pictures"]]
    assert heights == pytest.approx([0.2, 1 / 3, 0.5, 2 / 3, 0.8])


def test_like_detects_the_horizon_in_the_crop_and_writes_a_preview(run_draw):
    scene = render_scene("desert", 3, (256, 192))
    Image.fromarray(scene.image).save("photo.png")
    status, output = run_draw("--like photo.png")
    record, preview = read_metadata(Path("picture.png")), read_pixels("picture-like.jpg")
    assert status == 0
    assert record["anchor"]["horizon_y"] == pytest.approx((scene.horizon_y * 192 - 32) / 128, abs=0.02)
    assert np.median(record["outline"]) == pytest.approx(record["anchor"]["horizon_y"], abs=0.02)
    assert "100% of its width and 67% of its height" in output
    assert is_overlay(Path("picture-like.jpg"))
    assert preview[:28].mean() < 0.4 * scene.image[:28].mean()


def test_like_rejects_a_photo_without_a_horizon(run_draw):
    Image.new("RGB", (200, 100), (40, 40, 40)).save("wall.png")
    assert "No horizon was detected in wall.png" in run_draw("--like wall.png")[0]
    assert not Path("picture.png").exists()


def test_skyline_sets_the_outline_and_is_shifted_to_a_horizon(adapter_of):
    adapter = load_adapter(adapter_of())
    alone, shifted = (
        resolve_order(Order(prompt="", skyline="0.6,0.3,0.3,0.55", horizon=horizon), adapter).composition
        for horizon in (None, 0.7)
    )
    assert alone.outline[[0, 15, 16, 31]] == pytest.approx([0.6, 0.3, 0.3, 0.55], abs=0.025)
    assert alone.outline.min() == pytest.approx(0.3)
    assert alone.anchor.horizon_y == pytest.approx(np.median(alone.outline))
    assert shifted.outline == pytest.approx(alone.outline + 0.7 - alone.anchor.horizon_y)


def test_tilt_and_skyline_reach_the_sampler_through_an_exact_frame(run_draw, run_command, monkeypatch):
    compositions, generate_latents = [], Sampler.generate_latents
    monkeypatch.setattr(
        Sampler,
        "generate_latents",
        lambda *args, **options: compositions.extend(args[3]) or generate_latents(*args, **options),
    )
    run_draw("--skyline 0.6,0.3 --sweep tilt=-4 --exact --steps 1 --out first.png", "residual")
    assert "It is identical" in run_command("--again first-1.png")[1]
    assert [composition.tilt for composition in compositions] == [-4, -4]
    # The exact crop adds 4 rows on each side, and the level frame another 4.
    assert compositions[1].outline[[0, -1]] == pytest.approx([0.567, 0.367], abs=0.01)


def test_skyline_is_rejected_by_an_adapter_without_an_outline(run_draw):
    assert "adapter.outline=true" in run_draw("--skyline 0.6,0.3", "paper")[0]
    assert "not trained to follow a tilt" in run_draw("--horizon 0.3 --tilt=-4", "paper")[0]
    assert "needs a horizon or a skyline" in run_draw("--tilt 3", "residual")[0]


def test_missing_composition_is_reported(run_draw):
    assert (
        "Without --horizon or --subject, the composition is left to the model" in run_draw("", "subject")[1]
    )


@pytest.mark.parametrize(
    ("existing", "arguments"),
    [("picture.png", ""), ("picture-2.png", "--best-of 2"), ("picture-sheet.png", "--best-of 2")],
)
def test_existing_file_is_rejected_before_loading(run_draw, monkeypatch, existing, arguments):
    Path(existing).write_text("mine")
    with monkeypatch.context() as patch:
        patch.delattr(Artist, "__init__")
        assert f"{existing} exists" in run_draw(f"--horizon 0.3 {arguments}")[0]
    assert Path(existing).read_text() == "mine"
    assert run_draw(f"--horizon 0.3 --steps 1 --overwrite {arguments}")[0] == 0
    assert read_metadata(Path(existing))


def test_file_created_during_generation_is_kept(run_draw, monkeypatch):
    render_frames = Artist._render_frames
    monkeypatch.setattr(
        Artist,
        "_render_frames",
        lambda *args: Path("picture.png").write_text("mine") and render_frames(*args),
    )
    assert "picture-new1.png: seed 1" in run_draw("--horizon 0.3")[1]
    assert Path("picture.png").read_text() == "mine"


def test_upscaling_uses_the_adjacent_refiner_and_is_recorded(run_command, local_arguments, monkeypatch):
    class MockUpscaler:
        def upscale(self, rgb, prompt, seed, *, horizon):
            assert horizon == pytest.approx((0.3 * 25 + 3) / 32)  # in the rendered frame
            return rgb.repeat(2, 0).repeat(2, 1)

    arguments = "ocean --adapter adapters/placed --seed 1 --horizon 0.3 --width 50"
    assert "Upscaling needs a refiner" in run_command(f"{arguments} --upscale 2")[0]
    Path("adapters/refiner").mkdir()
    monkeypatch.setattr(Upscaler, "load", lambda base, refiner, precision: MockUpscaler())
    run_command(f"{arguments} --out small.png")
    run_command(f"{arguments} --upscale 2")
    assert np.array_equal(read_pixels("picture.png")[::2, ::2], read_pixels("small.png"))
    assert read_metadata(Path("picture.png"))["refiner"] == "./adapters/refiner"
    assert "It is identical" in run_command("--again picture.png --out same.png")[1]
    run_command("--again small.png --upscale 2 --out later.png")
    assert np.array_equal(read_pixels("later.png"), read_pixels("picture.png"))
    assert "is already upscaled" in run_command("--again picture.png --upscale 2 --out twice.png")[0]
    Path("adapters/refiner").rename("other")
    assert "It is identical" in run_command("--again picture.png --refiner other --out moved.png")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out picture.jpg", "must end in .png"),
        ("--out file/picture.png", "is not a writable directory"),
        ("--exact", "needs a horizon"),
        ("--tilt 16", "from -15 to 15 degrees"),
        ("--skyline 0.5", "needs 2 to 4096 heights"),
        ("--skyline 0.5,nan", "skyline height nan"),
        ("--base absent.safetensors", "does not exist as a file"),
        ("--base models/absent.safetensors", "does not exist as a file"),
        ("--lora absent.safetensors:0.5", "lora=absent.safetensors is not a file"),
        ("--image absent.png", "--image absent.png is not a file"),
        ("--image file", "file: it is empty"),
        ("--image-strength 0.5", "needs --image"),
        ("--scheduler eular", "Did you mean euler"),
        ("--scheduler EDMEulerScheduler", "cannot guide EDMEulerScheduler"),
        ("--scheduler AbsentScheduler", "not a diffusers scheduler"),
        ("--revision v1", "needs a hub name"),
        ("--count 2 --best-of 2", "Give only one of"),
        ("--count 0", "must give 1 to"),
        ("--best-of 0", "1 to 64 images"),
        ("--width 100000", "from 16 to 4096"),
        ("--guidance nan", "guidance=nan"),
        ("--sweep horizon --horizon 0.3", "omit --horizon"),
        ("--sweep --like file", "which --like takes from the photo"),
        ("--sweep strenght", "Did you mean strength"),
        ("--sweep strength", "needs a composition"),
        ("--subject centre", "not trained to place a subject"),
        ("--layout absent.png", "absent.png is not a file"),
        ("--like file", "file: it is empty"),
        ("--again file", "--again takes the prompt"),
    ],
)
def test_invalid_command_is_rejected_before_loading(run_draw, monkeypatch, arguments, message):
    Path("file").touch()
    monkeypatch.delattr(Artist, "__init__")
    assert message in run_draw(arguments)[0]
    assert [*Path().iterdir()] == [Path("file")]


def test_invalid_record_is_rejected(run_draw, run_command):
    run_draw("--horizon 0.3 --out first.png")
    record, rgb = read_metadata(Path("first.png")), np.zeros((8, 8, 3), np.uint8)
    Image.fromarray(rgb).save("bare.png")
    assert "holds no record" in run_command("--again bare.png")[0]
    for change, message in (
        ({"top": 99}, "top=99.0, must be from 0 to 0"),
        ({"seed": "one"}, "edited.png is damaged"),
        ({"adapter": "/no/adapter"}, "with --adapter"),
        ({"version": 4}, "edited.png has a record of version 4"),
        ({"kind": "other"}, "cannot be generated again"),
    ):
        write_image(Path("edited.png"), rgb, record | change)
        assert message in run_command("--again edited.png")[0]


def test_images_of_a_moved_experiment_are_reproduced(run_command, tiny, run_stages, small_base):
    arguments = "variant=placed,baseline variants.baseline.sampler.steps=2 generate.seeds=1 out=runs/first"
    base = shutil.copytree(small_base, Path("runs/base").resolve())
    run_stages("generate", *tiny, f"base={base}", *arguments.split())
    Path("runs").rename("moved")
    for variant in ("placed", "baseline"):
        original = max(Path(f"moved/first/pictures/mixed-{variant}/sweep").glob("*.png"))
        assert read_metadata(original)["base"] == "../../../../base"
        assert run_command(f"--again {original} --overwrite")[0] == 0
        assert np.abs(read_pixels("picture.png") - read_pixels(original)).max() <= 1


@pytest.mark.parametrize(
    "directory", ["experiment/pictures/mixed-placed/sweep", "layout/pictures/mixed-placed/layout"]
)
def test_version_1_record_of_the_generate_stage_is_reproduced(run_command, directory):
    original = min((STORED_DIRECTORY / directory).glob("*.png"))
    base = STORED_DIRECTORY / "experiment/base"  # the layout experiment recorded an absolute path
    assert run_command(f"--again {original}" + f" --base {base}" * directory.startswith("layout"))[0] == 0
    assert np.abs(read_pixels("picture.png") - read_pixels(original)).max() <= 1


@pytest.mark.parametrize("family", ["sdxl", "flux2", "z-image", "qwen-image", "flux1"])
def test_every_family_follows_a_horizon_at_any_size(adapter_of, family):
    artist = Artist(adapter_of("residual", family))
    high, low = (
        artist.draw(Order(prompt="ocean", horizon=horizon, width=51, height=37, steps=2))[0].picture
        for horizon in (0.2, 0.8)
    )
    assert high.shape == (37, 51, 3) and not np.array_equal(high, low)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_files_are_checked_before_torch_is_imported(adapter_of):
    Path("taken.png").touch()
    script = f"""
import atexit, contextlib, sys
from anchorcomp.cli.main import main
common = "ocean --adapter {adapter_of()} "
for arguments in (common + "--out taken.png", common + "--like taken.png", common + "--layout absent.png",
                  "ocean --adapter .", "--again taken.png", common + "--base absent.safetensors",
                  common + "--base .", common + "--lora taken.png", common + "--image taken.png",
                  "--prompts taken.png --adapter {adapter_of()}"):
    with contextlib.suppress(SystemExit):
        main(["draw", *arguments.split()])
    assert "torch" not in sys.modules, arguments
sys.argv[1:] = ["draw", *common.split(), "--horizon", "0.3", "--steps", "1"]
atexit.register(print, "Tearing down")  # runs after the command's handler, unless that ends the process
main()
"""
    command = [sys.executable, "-X", "importtime", "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Loading the model") == 1 and "nanobind" not in process.stderr
    assert "picture.png: seed" in process.stdout and "Tearing down" not in process.stdout
    assert "scipy.stats" not in process.stderr or sys.version_info < (3, 15)
