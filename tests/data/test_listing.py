import os

import pytest

from anchorcomp.data.listing import compute_shard_count, list_shard, scan_directory
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.ledger import LEDGER_FILE


def list_names(root, *arguments):
    return [file.name for file in list_shard(root, *arguments).photos]


def test_nested_photos_are_found_in_any_letter_case_and_system_files_are_not(create_files):
    system_files = [
        "._a.JPG",
        ".DS_Store",
        ".cache/x.jpg",
        "__MACOSX/b/c.jpeg",
        "b/@eaDir/c.jpeg/t.jpg",
        "Thumbs.db",
    ]
    root = create_files("a.JPG", "b/c.jpeg", "b/d e/f.HEIC", "raw.cr2", "jpg", *system_files)
    assert list_names(root) == ["a.JPG", "b/c.jpeg", "b/d e/f.HEIC"]
    assert scan_directory(root, root / "out").other_suffixes == {"cr2": 1, "": 1}


def test_experiments_inside_the_directory_are_not_photos(create_files):
    root = create_files(
        "a.jpg", "out/x.png", "runs/old/settings.json", "runs/old/stamps/a.json", "runs/old/y.png"
    )
    create_files(f"runs/new/{LEDGER_FILE}", "runs/new/z.png")
    assert list_shard(root, root / "out").skipped.keys() == {"runs/old/", "runs/new/"}
    assert list_names(root, root / "out") == ["a.jpg"]
    assert scan_directory(root, root / "out").photos == 1


def test_links_are_followed_and_loops_end(create_files):
    root = create_files("data/a.jpg", "elsewhere/b.jpg") / "data"
    for name, target in {
        "more": "../elsewhere",
        "loop": ".",
        "c.jpg": "a.jpg",
        "gone.jpg": "nowhere",
    }.items():
        (root / name).symlink_to(target)
    assert list_names(root) == ["a.jpg", "c.jpg", "more/b.jpg"]
    assert list_shard(root).skipped.keys() == {"gone.jpg", "loop/"}


@pytest.mark.parametrize("shards", [2, 64])
def test_each_photo_is_in_one_shard_with_its_caption(create_files, shards):
    photos = [f"Img.{n:02d}.jpg" for n in range(20)]
    root = create_files(*photos, *(f"img.{n:02d}{'.JPG' * (n % 2)}.txt" for n in range(20)))
    listings = [list_shard(root, None, shard, shards) for shard in range(shards)]
    assert sorted(photo.name for listing in listings for photo in listing.photos) == photos
    assert all(len(listing.sidecars) == len(listing.photos) < 20 for listing in listings)


def test_shards_double_with_the_photos_up_to_a_limit():
    assert [compute_shard_count(n, 2000) for n in (1, 2000, 2001, 4001, 10**6, 10**8)] == [
        1,
        1,
        2,
        4,
        256,
        256,
    ]


def test_a_json_file_for_every_photo_is_not_opened_as_a_table(create_files):
    root = create_files("a.jpg", "x/y/z/metadata.jsonl", "notes.csv", *(f"x/{n}.json" for n in range(30)))
    assert scan_directory(root, root / "out").tables == ["x/y/z/metadata.jsonl", "notes.csv"]


def test_each_directory_is_read_once_under_its_real_name(create_files):
    names = [f"dir{index}/a.jpg" for index in range(10)]
    root = create_files(*names)
    (root / "current").symlink_to("dir3")
    for source in range(10):
        for target in range(10):
            (root / f"dir{source}/link{target}").symlink_to(f"../dir{target}")
    assert list_names(root) == names


def test_depth_is_not_limited_by_recursion(tmp_path):
    directory = str(tmp_path)
    for _ in range(1100):
        os.mkdir(directory := f"{directory}/d")  # noqa: PTH102 (pathlib is quadratic in the depth)
    (tmp_path / f"{'d/' * 1100}a.jpg").touch()
    assert list_names(tmp_path) == [f"{'d/' * 1100}a.jpg"]


def test_auxiliary_images_of_other_trainers_are_skipped_with_a_reason(create_files):
    photos = ["img/10_ocean/a.jpg", "img/10_ocean/carnival_mask.jpg"]
    companions = [
        "img/10_ocean/a-masklabel.png",
        "img/10_ocean/a-condlabel.png",
        "img/10_ocean/a_mask.png",
        "img/10_ocean/a.canny.png",
    ]
    directories = ["reg/", "masks/", "img/10_ocean/_controls/", "conditioning_images/", "model/sample/"]
    directories += [
        "reg_images/1_ocean/",
        "control_images/",
        "output/my_lora/samples/",
        "workspace/run/samples/0/",
    ]
    auxiliary = [f"{directory}{name}" for directory in directories for name in ("a.png", "b.png")]
    root = create_files(*photos, *companions, *auxiliary, "img/10_ocean/a.npz")
    assert list_names(root) == photos
    assert list_shard(root).skipped.keys() == {*companions, *auxiliary}


def test_a_directory_with_only_a_broken_link_is_refused_by_name(tmp_path):
    (tmp_path / "ocean").symlink_to("unmounted")
    with pytest.raises(UserError, match="ocean: it is a symbolic link"):
        scan_directory(tmp_path, tmp_path / "out")
