import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from anchorcomp.data.annotations.store import read_experiment_photos
from anchorcomp.model.base import Base
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.training.cache import EncodingCache, write_shard
from anchorcomp.training.views import read_views
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.progress import Progress


@pytest.fixture(params=["truncated", "newer", "unversioned"])
def unreadable_shard(request, trained, tmp_path):
    path = shutil.copyfile(
        min(trained.output_directory.glob("cache/*/*.safetensors")), tmp_path / "00001.safetensors"
    )
    if request.param == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        entries = {key: tensor.clone() for key, tensor in load_file(path).items()}
        save_file(entries, path, {"version": "99"} if request.param == "newer" else None)
    return path


def test_unreadable_shard_is_named(unreadable_shard):
    with pytest.raises(UserError, match=unreadable_shard.name):
        EncodingCache([unreadable_shard])


def test_encoding_names_an_unreadable_sibling_and_continues(trained, unreadable_shard, capsys):
    path, (photo, other_photo, *_) = unreadable_shard.with_stem("00000"), read_experiment_photos(trained)
    write_shard(
        path, [photo], trained.photo_directory, Base(trained.base_source), trained.train, Progress("test")
    )
    assert f"Not reusing {unreadable_shard}" in capsys.readouterr().err
    cache = EncodingCache([path])
    assert cache.read_latent(photo, 0).shape[:2] == (2, 8)
    with pytest.raises(UserError, match=f"no entry for {other_photo.file}"):
        cache.read_latent(other_photo, 0)


def test_photos_of_equal_size_are_encoded_together_and_keep_their_own_latents(trained, tmp_path):
    base, path, batch_sizes = Base(trained.base_source), tmp_path / "00000.safetensors", []
    photos = read_experiment_photos(trained)[:6]
    photos = [replace(photo, width=100, height=(100, 40)[index % 2]) for index, photo in enumerate(photos)]
    base.vae.encoder.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    write_shard(path, photos, trained.photo_directory, base, trained.train, Progress("test"))
    assert batch_sizes == [3, 3, 3]  # a wide photo has two views
    cache = EncodingCache([path])
    for photo in photos:
        for index, view in enumerate(
            read_views(trained.photo_directory, photo, trained.train, base.downscale)
        ):
            expected = base.encode_image(view).cpu()
            torch.testing.assert_close(
                cache.read_latent(photo, index).float(), expected, atol=2e-3, rtol=2e-3
            )


def test_a_reader_thread_names_a_missing_photo(trained, tmp_path):
    photo, path = replace(read_experiment_photos(trained)[0], file="gone.png"), tmp_path / "00000.safetensors"
    with pytest.raises(UserError, match=r"gone\.png"):
        write_shard(path, [photo], tmp_path, Base(trained.base_source), trained.train, Progress("test"))
    assert not path.exists()


def test_embeddings_beyond_the_float16_range_are_cached(trained, tmp_path):
    base, path = Base(trained.base_source), tmp_path / "00000.safetensors"
    base.encode_prompt = lambda prompts: PromptEmbeddings.from_tokens([torch.full((3, 2), 2.0**20)])
    write_shard(path, [], trained.photo_directory, base, trained.train, Progress("test"))
    assert torch.equal(EncodingCache([path]).read_prompt("").tokens, torch.full((1, 3, 2), 2.0**20))
