import pytest

from anchorcomp.evaluation.prompts import Prompt, read_prompts
from anchorcomp.utils.errors import UserError


@pytest.mark.parametrize("name", ["photographic", "words", "scenes"])
@pytest.mark.parametrize("category", ["desert", "salt marsh"])
def test_category_model_gets_only_prompts_of_its_category(name, category):
    prompts = read_prompts(name).select_prompts(category)
    assert prompts and all(category in prompt.text and prompt.category == category for prompt in prompts)


def test_prompt_text_is_preserved(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text('categories:\n  Beach: [no, 1.50, "${x} {y}: é"]\n', encoding="utf-8-sig")
    assert read_prompts(str(file)).select_prompts("beach") == [
        Prompt(text, "beach") for text in ("no", "1.50", "${x} {y}: é")
    ]


def test_mixed_list_replaces_the_interleaved_prompts(tmp_path):
    file = tmp_path / "mine.yaml"
    texts = [f"scene {number}" for number in range(12)]
    file.write_text(f"categories:\n  mixed: {texts}\n  desert: [dunes]\n")
    assert [prompt.text for prompt in read_prompts(str(file)).select_prompts("mixed")] == texts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a lake\na hill\n", "must be YAML with `categories:`"),
        ("", "must be YAML with `categories:`"),
        ("categories: {lake: [a lake}", "Cannot read"),
        (
            "categories:\n  lake:\n    - style: calm\n",
            "`lake` must be a list of non-empty prompts. Quote",
        ),
        ("categories: {Beach: [a], beach: [b]}", "`Beach` and `beach` are for the same category"),
        ("categories: {lake: []}", "`lake` must be a list"),
        ("categories: {lake: [a]}\nvalidaton: [b]", "Did you mean validation"),
        ("version: 2\ncategories: {lake: [a]}", "format version 2"),
    ],
)
def test_invalid_yaml_file_is_rejected_with_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml.*{message}|{message}.*mine.yaml"):
        read_prompts(str(tmp_path / "mine.yaml"))


def test_unknown_name_suggests_the_nearest():
    with pytest.raises(UserError, match="Did you mean photographic"):
        read_prompts("photografic")


def test_words_file_follows_the_photo_categories():
    prompts = read_prompts("words", ["moor", "desert", "salt_flat"]).select_prompts("mixed")
    assert [prompt.text for prompt in prompts] == ["desert", "moor", "salt flat"]


def test_text_file_has_one_prompt_per_line_for_every_model(tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_bytes("style: calm lake \r\n\r\n{category} at dusk, é".encode("utf-8-sig"))
    prompts = read_prompts(str(file))
    for category, value in (("mixed", "landscape"), ("desert", "desert")):
        texts = [prompt.text for prompt in prompts.select_prompts(category)]
        assert texts == ["style: calm lake", f"{value} at dusk, é"]


def test_text_file_in_the_yaml_format_is_parsed_as_yaml(tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("version: 1\ncategories:\n  lake: [a lake]\n")
    assert read_prompts(str(file)).select_prompts("mixed") == [Prompt("a lake", "lake")]


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "is empty"), ("a".encode("utf-16"), "is not UTF-8")]
)
def test_invalid_text_file_is_rejected_with_the_cause(tmp_path, content, message):
    (tmp_path / "prompts.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"prompts.txt {message}"):
        read_prompts(str(tmp_path / "prompts.txt"))
