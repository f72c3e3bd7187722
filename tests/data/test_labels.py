import json
import time

import pytest

from anchorcomp.config.data import ExtractSettings
from anchorcomp.data.labels import label_photos
from anchorcomp.data.listing import FileEntry, Listing, list_shard, scan_directory
from anchorcomp.data.tables import find_tables


def label_directory(root, **settings):
    extract = ExtractSettings(**settings)
    tables = find_tables(root, scan_directory(root, root / "out").tables, extract.captions)
    return label_photos(root, list_shard(root), tables, extract)


def get_captions(root):
    return {
        name: label.caption
        for name, label in label_directory(root).labels.items()
        if label.caption_from != "category"
    }


def get_categories(root, **settings):
    return [label.category for label in label_directory(root, **settings).labels.values()]


def test_sidecars_are_matched_however_they_are_named_and_win_over_tables(create_files):
    text = {
        "a.txt": "\ufeffone\r\ntwo\r\n",
        "B.JPG.TXT": "b",
        "c.caption": "c",
        "captions/d.txt": "d",
        "e.txt": "",
    }
    text["captions.csv"] = "file,caption\na.jpg,other\ne.jpg,e\n"
    root = create_files("a.jpg", "b.jpg", "c.png", "d.jpg", "e.jpg", text=text)
    assert list(get_captions(root).values()) == ["one two", "b", "c", "d", "e"]


def test_the_cropped_1901_layout_joins_on_stems_and_its_directories_are_not_categories(create_files):
    inner = "normalized-20260220T232113Z-3-001/normalized"
    text = {
        "image_captions.csv": "image_id,index,caption,normalized_path\n"
        "nature_000001,1,Waves on a beach.,/content/drive/MyDrive/normalized/nature_000001.jpg\n",
        "image_captions.json": json.dumps(
            {"nature_000001": "Waves on a beach.", "nature_000002": "gone", "nature_000003": "Sand dunes."}
        ),
    }
    root = create_files(f"{inner}/nature_000001.jpg", f"{inner}/nature_000003.jpg", text=text)
    assert list(get_captions(root).values()) == ["Waves on a beach.", "Sand dunes."]
    assert get_categories(root) == ["ocean", "desert"]
    assert label_directory(root).warnings.counts == {"Rows that match no photo, in image_captions.json": 1}


def test_each_metadata_file_describes_only_its_directory(create_files):
    rows = '{"file_name": "1.jpg", "text": "%s"}\n{"file_name": "2.jpg", "text": "%s"}'
    text = {"train/metadata.jsonl": rows % ("t1", "t2"), "test/metadata.jsonl": rows % ("v1", "v2")}
    root = create_files("train/1.jpg", "train/2.jpg", "test/1.jpg", text=text)
    assert get_captions(root) == {"test/1.jpg": "v1", "train/1.jpg": "t1", "train/2.jpg": "t2"}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("b/1.jpg", "b/1.jpg"),
        ("./B/1.JPG", "b/1.jpg"),
        ("C:\\Users\\me\\b\\1.jpg", "b/1.jpg"),
        ("b/1.tif", "b/1.jpg"),
        ("a/1.png", "a/1.png"),
        ("cafe\u0301.jpg", "a/caf\xe9.jpg"),
        ("forest/caf\xe9.jpg", None),
        ("/old/forest/caf\xe9.jpg", None),
        ("1.jpg", None),  # in two directories
        ("b/caf\xe9.jpg", None),  # deleted from b; the one in a is another photo
    ],
)
def test_a_row_matches_its_photo_or_none(create_files, written, expected):
    root = create_files(
        "a/1.jpg", "a/1.png", "a/caf\xe9.jpg", "b/1.jpg", text={"c.csv": f"file,text\n{written},x"}
    )
    assert get_captions(root) == ({expected: "x"} if expected else {})
    assert label_directory(root).warnings.counts.total() == (expected is None)


def test_a_caption_file_that_is_not_utf8_is_reported_and_not_misread(create_files):
    result = label_directory(create_files("a.jpg", text={"a.txt": "Ålesund".encode("cp1252")}))
    assert result.labels["a.jpg"].caption == ""
    assert list(result.warnings.examples.values()) == [["a.txt"]]


@pytest.mark.parametrize(
    ("photos", "expected"),
    [
        (["Desert/1.jpg", "Salt Flats/x/2.jpg", "Mixed/3.jpg", "4.jpg"], ["", "desert", "", "salt flats"]),
        (["DESERT/1.jpg"], ["desert"]),
        (
            ["img/10_ocean/1.jpg", "img/5_salt flats/2.jpg", "img/100_desert/3.jpg"],
            ["desert", "ocean", "salt flats"],
        ),
        (["img/20_sks beach/1.jpg"], ["sks beach"]),
        (["05_lake/1.jpg", "10_35mm film/2.jpg"], ["lake", "35mm film"]),
        (["training/1.jpg", "eval/2.jpg"], ["", ""]),
        (["DCIM/100_FUJI/1.jpg", "2024_iceland/2.jpg"], ["", ""]),
        (["trip/1.jpg"], [""]),
        (["set/train/beach/1.jpg", "set/val/beach/2.jpg"], ["beach", "beach"]),
        (["2023/1.jpg", "2024-05/2.jpg", "DCIM/100CANON/3.jpg"], ["", "", ""]),
        (["flickr/forest/1.jpg", "own/ocean/2.jpg"], ["forest", "ocean"]),
    ],
)
def test_directories_with_specific_names_are_categories(create_files, photos, expected):
    assert get_categories(create_files(*photos)) == expected


def test_a_column_wins_over_a_directory_and_a_directory_over_keywords(create_files):
    table = "file,caption,category\n1.jpg,sand dunes,Coast\n2.jpg,sand dunes,\n"
    root = create_files("forest/1.jpg", "forest/2.jpg", "forest/3.jpg", text={"captions.csv": table})
    assert get_categories(root) == ["coast", "forest", "forest"]
    assert get_categories(root, folder_categories=False) == ["coast", "desert", ""]
    assert label_directory(root).labels["forest/3.jpg"].caption == "forest"


@pytest.mark.parametrize(
    ("caption", "category", "ambiguous"),
    [
        ("Pine TREES below a peak", "forest", False),
        ("a glacier", "arctic", True),
        ("sand dunes by sea waves", "desert", True),
        ("a nice street in season", "", True),
    ],
)
def test_two_keywords_decide_and_fewer_are_ambiguous(create_files, caption, category, ambiguous):
    label = label_directory(create_files("a.jpg", text={"a.txt": caption})).labels["a.jpg"]
    assert (label.category, label.is_ambiguous) == (category, ambiguous)


def test_categories_and_the_fallback_are_configurable(create_files):
    root = create_files(
        "a.jpg", "b.jpg", "c.jpg", text={"a.txt": "a tram", "b.txt": "farms", "c.txt": "dunes"}
    )
    settings = {"categories": ["City", "farm"], "keywords": {"city": ["Tram"]}}
    assert get_categories(root, **settings) == ["city", "farm", ""]
    assert get_categories(root, **settings, fallback_category="farm") == ["city", "farm", "farm"]


@pytest.mark.parametrize(
    ("second", "expected"), [("val", {"val/1.jpg": "dunes"}), ("test", {"val/1.jpg": ""})]
)
def test_a_row_of_an_absent_directory_does_not_take_another_photo(create_files, second, expected):
    root = create_files("val/1.jpg", text={"c.csv": f"file,text\ntrain/1.jpg,waves\n{second}/1.jpg,dunes"})
    assert get_captions(root) == expected


def test_sidecars_can_be_read_without_a_table_that_holds_no_captions(create_files):
    root = create_files("a.jpg", text={"a.txt": "dunes", "metadata.csv": "file_name,iso\na.jpg,100"})
    assert label_directory(root, captions="sidecars").labels["a.jpg"].caption == "dunes"


def test_a_table_is_found_among_many_metadata_files(create_files):
    metadata = {f"{number}.jpg.json": "{}" for number in range(20)}
    assert get_captions(create_files("a.jpg", text={"labels.csv": "file,text\na.jpg,x", **metadata})) == {
        "a.jpg": "x"
    }


def test_a_yolo_label_is_not_a_caption(create_files):
    text = {"a.txt": "0 0.5 0.5 0.25 0.125\n", "captions.csv": "file,caption\na.jpg,dunes"}
    result = label_directory(create_files("a.jpg", text=text))
    assert result.labels["a.jpg"].caption == "dunes"
    assert list(result.warnings.examples.values()) == [["a.txt"]]


def test_conflicting_captions_name_both_files(create_files):
    root = create_files("a.jpg", text={"a.txt": "sea", "captions.csv": "file,caption\na.jpg,dunes"})
    assert label_directory(root).warnings.examples == {
        "Conflicting captions": ["a.jpg: used a.txt, not captions.csv"]
    }


def test_an_unrecognised_caption_column_is_read_or_named(create_files):
    root = create_files("a.jpg", text={"list.csv": "file,caption_en,category\na.jpg,dunes,desert"})
    assert get_captions(root) == {"a.jpg": "dunes"}
    create_files(text={"list.csv": "file,caption_en,caption_de,category\na.jpg,dunes,Sand,desert"})
    (cause,) = label_directory(root).warnings.counts
    assert "list.csv" in cause and "caption_en, caption_de" in cause


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", '{"file_name": "a.jpg", "legende": "dunes"}'),
        ("metadata.csv", "file_name;legende\r\na.jpg;dunes"),
        ("list.tsv", '"file_name"\t"legende"\na.jpg\tdunes'),
    ],
)
def test_a_table_without_captions_is_named_with_its_columns_and_not_refused(create_files, name, text):
    result = label_directory(create_files("a.jpg", text={name: text, "a.txt": "sand"}))
    assert result.labels["a.jpg"].caption == "sand"
    assert list(result.warnings.examples.values()) == [[f"{name} (file_name, legende)"]]


def test_kohya_metadata_is_read_and_other_trainers_json_files_are_not(create_files):
    files = {
        "meta_cap.json": {"a": {"caption": "dunes", "tags": "sand, sky"}},
        "concepts.json": [{"name": "a", "path": "img", "image": {"enable_crop_jitter": True}, "text": {}}],
        "multidatabackend.json": [{"id": "a", "caption_strategy": "textfile"}],
        "img/aspect_ratio_bucket_metadata_a.json": {"/old/img/a.jpg": {"original_size": [64, 48]}},
        "settings.json": {"a": "adamw"},
    }
    root = create_files("img/a.jpg", text={name: json.dumps(content) for name, content in files.items()})
    assert get_captions(root) == {"img/a.jpg": "dunes"}
    assert list(label_directory(root).warnings.counts.values()) == [4]


def test_file_names_are_captions_on_request(create_files):
    result = label_directory(create_files("x/Sand_dunes at 5.30.jpg"), captions="filenames")
    assert [(label.caption, label.category) for label in result.labels.values()] == [
        ("Sand dunes at 5.30", "desert")
    ]


def test_captions_with_another_trainers_syntax_are_counted(create_files):
    text = {
        "a.txt": "[trigger] beach",
        "b.txt": "a {red|blue} sky",
        "c.txt": "sks ||| sea",
        "d.txt": "[x] {y}",
    }
    result = label_directory(create_files("a.jpg", "b.jpg", "c.jpg", "d.jpg", text=text))
    assert list(result.warnings.examples.values()) == [["a.jpg", "b.jpg", "c.jpg"]]


def test_a_captions_directory_may_mirror_the_photo_directories(create_files):
    text = {"captions/a/1.txt": "one", "captions/b/1.txt": "two"}
    root = create_files("images/a/1.jpg", "images/b/1.jpg", text=text)
    assert list(get_captions(root).values()) == ["one", "two"]


def test_matching_many_photos_with_one_name_takes_linear_time(create_files):
    directories = [f"scene_{index}/" for index in range(4000)]
    rows = "".join(f"/mnt/old/{directory}image.png,{directory}\n" for directory in directories)
    root = create_files(text={"captions.csv": f"file,caption\n{rows}"})
    listing = Listing([FileEntry(f"{name}image.png", 0, 0) for name in directories], [], set(directories))
    start = time.process_time()
    labels = label_photos(root, listing, ["captions.csv"], ExtractSettings()).labels
    assert time.process_time() - start < 5  # a quadratic join takes 40 s
    assert [label.caption for label in labels.values()] == directories
