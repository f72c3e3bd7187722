import json

import pytest

from anchorcomp.data.tables import find_tables, read_rows
from anchorcomp.utils.errors import UserError

A, B = "dunes, at dawn", "Ålesund"
COCO = {
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}],
    "annotations": [{"id": 1, "image_id": 7, "caption": A}, {"id": 2, "image_id": 8, "caption": B}],
}
RECORDS = [{"file_name": "a.jpg", "text": A}, {"text": B, "file_name": "b.jpg", "width": 4}]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", f'file,caption\na.jpg,"{A}"\nb.jpg,{B}'),
        ("csv", f"\ufeffFile Name;CAPTION\r\na.jpg;{A}\r\n;\r\n\r\nb.jpg;{B}\r\n"),
        ("csv", f'My photos, 2024\n\n,text, image ,,\n0, "{A}", a.jpg,,\n1,{B} ,b.jpg\n'),
        ("csv", f"sep=|\rpath|prompt\ra.jpg|{A}\rb.jpg|{B}\r"),
        ("tsv", f"id\tfile\tdescription\n1\ta.jpg\t{A}\n2\tb.jpg\t{B}\n"),
        ("jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("json", json.dumps(RECORDS)),
        ("json", json.dumps({"version": 2, "photos": RECORDS})),
        ("json", json.dumps({"a.jpg": A, "b.jpg": [B, "another"]})),
        ("json", json.dumps({"a.jpg": {"caption": A}, "b.jpg": {"caption": B, "category": None}})),
        ("json", json.dumps(COCO)),
    ],
)
def test_tables_in_every_supported_format_give_the_same_rows(create_files, suffix, text):
    name = f"list.{suffix}"
    root = create_files(text={name: text})
    assert find_tables(root, [name], "auto") == [name]
    assert [row[:3] for row in read_rows(root / name)] == [("a.jpg", A, ""), ("b.jpg", B, "")]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("captions.csv", "a.jpg,dunes\n", "`file` column"),
        ("list.csv", "file,caption\na.jpg,dunes, at dawn\n", "Line 2 has too many cells"),
        ("list.csv", 'file,caption\na.jpg,x\nb.jpg,"open\nc.jpg,y\n', "line 3 has a quotation mark"),
        ("list.csv", "file,caption\na.jpg,Ålesund\n".encode("cp1252"), "UTF-8"),
        ("list.csv", "file,caption\na.jpg," + "x" * 10_001, "over 10,000 characters"),
        ("metadata.jsonl", '{"file": "a.jpg", "text": "x"}\n{"file": "b.j', "Line 2 is not valid JSON"),
        ("captions.jsonl", '{"file": "a.jpg", "note": "x"}', "`caption` or `category`"),
        ("captions.json", '{\n"a.jpg": "x",\n}', "not valid JSON"),
        ("captions.jsonl", "", "`file` column"),
        ("captions.json", "3", "Entry 1 names no file"),
    ],
    ids=range(10),
)
def test_an_invalid_table_is_refused_with_its_cause(create_files, name, text, cause):
    root = create_files(text={name: text})
    assert find_tables(root, [name], "auto") == [name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        list(read_rows(root / name))


def test_a_record_may_lack_its_caption(create_files):
    root = create_files(
        text={"metadata.jsonl": '{"file": "a.jpg"}\n{"file": "b.jpg", "text": "x"}\n{"file": "c.jpg"}'}
    )
    assert [row[:3] for row in read_rows(root / "metadata.jsonl") if row.caption] == [("b.jpg", "x", "")]


def test_unrelated_tables_are_ignored(create_files):
    text = {
        "bars.csv": "file,top_px\na.jpg,3\n",
        "info.json": '{"title": "Trip"}',
        "x.json": "{",
        "e.csv": "",
    }
    assert find_tables(create_files(text=text), list(text), "auto") == []


def test_the_user_may_choose_one_table_or_none(create_files):
    root = create_files("captions.csv", "better.txt")
    assert find_tables(root, ["captions.csv"], "better.txt") == ["better.txt"]
    assert find_tables(root, ["captions.csv"], "none") == []
    with pytest.raises(UserError, match=r"extract\.captions=best\.csv"):
        find_tables(root, [], "best.csv")


def test_a_tsv_caption_may_start_with_a_quoted_phrase(create_files):
    text = 'file\tcaption\na.jpg\t"Big Sur" at "dawn"\nb.jpg\t"""Quoted"" by\na spreadsheet"\n'
    rows = read_rows(create_files(text={"captions.tsv": text}) / "captions.tsv")
    assert [row.caption for row in rows] == ['"Big Sur" at "dawn"', '"Quoted" by\na spreadsheet']


@pytest.mark.parametrize(
    ("header", "others"),
    [("name,description", []), ("file,description", []), ("file,description", ["labels.csv"])],
)
def test_a_credits_table_is_not_a_caption_table(create_files, header, others):
    text = {"credits.csv": f"{header}\na.jpg,Photo by Ann", **dict.fromkeys(others, "file,text\na.jpg,dunes")}
    assert find_tables(create_files(text=text), list(text), "auto") == others
