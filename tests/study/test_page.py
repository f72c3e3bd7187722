"""The page in headless Chromium, from file:// and offline."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from anchorcomp.composition.types import Box, Layout
from anchorcomp.evaluation.protocols import EvaluationProtocol
from anchorcomp.study.merge import merge_responses

PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
# Returns the horizon of each displayed image, and the height of the requested line if it is visible.
READ_SCREEN = """async () => {
  const heights = [];
  for (const image of document.querySelectorAll(".frame img")) {
    await image.decode();
    const context = new OffscreenCanvas(1, 320).getContext("2d");
    context.drawImage(image, 0, 0, 1, 320);
    const {data} = context.getImageData(0, 0, 1, 320);
    heights.push(data.filter((v, i) => i % 4 == 2 && v > 135).length / 320);
  }
  const line = document.querySelector(".line"), box = line.getBoundingClientRect();
  const frame = line.parentNode.getBoundingClientRect();
  return [heights, line.checkVisibility() ? (box.top + box.height / 2 - frame.top) / frame.height : null];
}"""


class Rater:
    def __init__(self, context, path, name):
        self.page = context.new_page()
        self.page.goto(path.as_uri())
        self.page.get_by_label("Your name").fill(name)
        self.press_button("Start")

    def press_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).first.dispatch_event("click")

    def get_point(self, side, y):
        frame = self.page.locator(".frame").nth(side)
        frame.evaluate("frame => frame.scrollIntoView({block: 'center'})")
        box = frame.bounding_box()
        return box["x"] + 50, box["y"] + y * box["height"]

    def answer_first_part(self):
        """Mark the true horizons, and choose the image with more sky."""
        heights, line = self.page.evaluate(READ_SCREEN)
        assert line is None
        for side, y in enumerate(heights):
            self.page.mouse.click(*self.get_point(side, y))
        self.press_button("AB"[heights[1] > heights[0]])
        self.press_button("Next")

    def answer_second_part(self, *, tie=False):
        (a, b), line = self.page.evaluate(READ_SCREEN)
        self.press_button("About equal" if tie else "AB"[abs(b - line) < abs(a - line)])
        self.press_button("Next")

    def save_response(self, path):
        with self.page.expect_download() as download:
            self.press_button("Save answers")
        download.value.save_as(path)
        return json.loads(path.read_text())

    def get_horizons(self, directory):
        """Return the saved horizons of the first pair, from left to right."""
        first = self.save_response(directory / "saved.json")["answers"][0]
        return first["horizons"][:: 1 if first["left"] == "a" else -1]


@pytest.fixture
def start_rater(browser):
    """Opens the page in a new browser context. Any script error or network request fails the test."""
    contexts, errors = [], []

    def open_page(path, name="Ana", script="", **device):
        context = browser.new_context(offline=True, **device)
        context.add_init_script(script)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
        contexts.append(context)
        return Rater(context, path, name)

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def test_scripted_raters_give_expected_win_rates_across_reloads(create_experiment, start_rater):
    experiment = create_experiment("variant=placed,lora")
    _, path = experiment.write_study(4)
    for name in ("Ana", "Ben", "Cy"):
        rater = start_rater(path, name)
        rater.answer_first_part()
        early = rater.save_response(experiment.response_directory / f"{name}-early.json")
        rater.page.reload()
        assert rater.save_response(experiment.response_directory / f"{name}-again.json") == early
        for _ in range(3):
            rater.answer_first_part()
        rater.press_button("Next")
        assert rater.page.get_by_role("button", name="Back").is_disabled()
        for number in range(4):
            rater.answer_second_part(tie=name == "Cy")
            if number == 1:
                rater.page.reload()
        assert rater.page.get_by_text("That was the last pair").is_visible()
        rater.save_response(experiment.response_directory / f"{name}.json")
    statuses = [
        result.status
        for result in merge_responses(experiment.output_directory, [experiment.response_directory])
    ]
    assert statuses == ["repeated", "repeated", "complete"] * 3
    assert experiment.get_cells("study-wins", keys=3) == {
        ("Follows the request", "mixed-placed", "mixed-lora"): [4, 8, 4, 0, pytest.approx(10 / 12)],
        ("Better image", "mixed-placed", "mixed-lora"): [4, 0, 0, 12, 0],
    }
    assert experiment.get_cells("study-horizons")["skyline"] == pytest.approx([24, 1, 1, 0, 1], abs=0.005)


def test_order_and_sides_are_random_per_rater(experiment, start_rater, tmp_path):
    _, path = experiment.write_study(18)
    first, second = (start_rater(path).save_response(tmp_path / "saved.json") for _ in range(2))
    orders = [[answer["pair"] for answer in saved["answers"]] for saved in (first, second)]
    sides = [{answer["pair"]: answer["left"] for answer in saved["answers"]} for saved in (first, second)]
    assert orders[0] != orders[1] and sides[0] != sides[1] and first["rater"] != second["rater"]


def test_horizon_is_set_by_mouse_keyboard_or_button_and_text_is_escaped(experiment, start_rater, tmp_path):
    _, path = experiment.write_study()
    rater = start_rater(path, "<b>Ana</b>")
    page = rater.page
    assert page.inner_text("#prompt") == f"“{experiment.rows['prompt'][0]}”"
    assert not page.locator(".mark:visible").count() and page.get_by_role("button", name="Next").is_disabled()
    page.mouse.move(*rater.get_point(0, 0.2))
    page.mouse.down()
    page.mouse.move(*rater.get_point(0, 0.7))
    page.mouse.up()
    page.mouse.move(*rater.get_point(0, 0.4))
    page.get_by_role("slider").nth(1).focus()
    for key in ("ArrowDown", "PageDown", "PageDown", "ArrowUp"):
        page.keyboard.press(key)
    assert rater.get_horizons(tmp_path) == pytest.approx([0.7, 0.095], abs=0.004)
    rater.press_button("No horizon")
    assert rater.get_horizons(tmp_path) == ["none", 0.095]
    second_tab = page.context.new_page()
    second_tab.goto(path.as_uri())
    second_tab.get_by_role("button", name="About equal").click()
    page.get_by_role("button", name="About equal", pressed=True).wait_for()


def test_touch_taps_and_drags_mark_and_scrolling_does_not(experiment, start_rater, tmp_path):
    rater = start_rater(experiment.write_study()[1], **PHONE)
    rater.page.touchscreen.tap(*rater.get_point(0, 0.3))
    rater.page.touchscreen.tap(*rater.get_point(1, 0.8))
    assert rater.get_horizons(tmp_path) == pytest.approx([0.3, 0.8], abs=0.01)
    touch = rater.page.context.new_cdp_session(rater.page)
    for side, heights in (
        (0, (0.3, 0.4, 0.5, 0.6)),
        (1, (0.4, 0.3, 0.2, 0.1)),
    ):  # on the line, then away from it
        points = [dict(zip("xy", rater.get_point(side, y), strict=True)) for y in heights]
        for kind, point in zip(["touchStart", *["touchMove"] * 3], points, strict=True):
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert rater.get_horizons(tmp_path) == pytest.approx([0.6, 0.8], abs=0.01)
    assert rater.page.evaluate("document.documentElement.scrollWidth") == 360


def test_unavailable_storage_shows_a_warning_and_saving_works(experiment, start_rater, tmp_path):
    rater = start_rater(
        experiment.write_study()[1], script="Storage.prototype.setItem = () => { throw Error('full'); }"
    )
    rater.answer_first_part()
    assert rater.page.get_by_text("does not keep your answers").is_visible()
    assert None not in rater.get_horizons(tmp_path)


def test_second_rater_can_start_in_the_same_browser(create_experiment, start_rater):
    rater = start_rater(create_experiment("variant=placed,lora").write_study(1)[1])
    rater.answer_first_part()
    rater.press_button("Next")
    rater.answer_second_part()
    rater.page.on("dialog", lambda dialog: dialog.accept())
    with rater.page.expect_download() as download:
        rater.press_button("Start as another person")
    assert json.loads(download.value.path().read_text())["name"] == "Ana"
    rater.page.reload()
    assert rater.page.get_by_label("Your name").is_visible()


def test_subject_box_is_displayed_at_its_requested_position(create_experiment, start_rater):
    experiment = create_experiment("variant=placed,lora", "condition=subject")
    study, path = experiment.write_study(1)
    rater = start_rater(path)
    assert not rater.page.locator(".box:visible").count()
    rater.answer_first_part()
    rater.press_button("Next")
    frame, box = (rater.page.locator(name).last.bounding_box() for name in (".frame", ".box"))
    shown = [(box[at] - frame[at]) / frame[side] for at, side in (("x", "width"), ("y", "height"))]
    shown += [box[side] / frame[side] for side in ("width", "height")]
    row = experiment.get_row(study.pairs[0][0])
    requested = Box(row["target_subject_x"], row["target_subject_y"], 0.25, 0.125)
    assert shown == pytest.approx([*requested.edges[:2], 0.25, 0.125], abs=0.005)
    assert rater.page.evaluate(READ_SCREEN)[1] == pytest.approx(row["target_y"], abs=0.005)


def test_layout_is_displayed_as_a_map_and_its_iou_is_correlated(create_experiment, start_rater, monkeypatch):
    layout = Layout(
        np.repeat([[1], [2], [3], [0]], 8, axis=1).astype(np.uint8), ("sky", "<i>tree", "<i>tree")
    )
    monkeypatch.setattr(EvaluationProtocol, "annotations", SimpleNamespace(read_layout=lambda file: layout))
    experiment = create_experiment("variant=placed,lora", "condition=layout")
    experiment.rows["iou"] = 1 - experiment.rows["horizon_y"]
    study, path = experiment.write_study(3)
    rater = start_rater(path)
    assert not rater.page.locator("#layout").is_visible() and ".jpg" not in path.read_text()
    for _ in range(3):
        rater.answer_first_part()
    rater.press_button("Next")
    assert rater.page.locator("#layout li").all_inner_texts() == ["sky", "<i>tree", "(anything)"]
    assert rater.page.locator("#layout img").is_visible() and rater.page.evaluate(READ_SCREEN)[1] is None

    def choose_placed(pair):
        return experiment.answer_accurately(pair) | {"follows": "ab"[pair[1].model == "mixed-placed"]}

    merge_responses(
        experiment.output_directory,
        [experiment.write_response(study, name, rule=choose_placed) for name in "abc"],
    )
    assert experiment.get_cells("study-metrics")["iou"] == [1, -1]
    assert experiment.get_cells("study-control") == {}


@pytest.mark.parametrize("button", ["Next", "Back"])
@pytest.mark.parametrize(
    "device", [PHONE, {"viewport": {"width": 360, "height": 640}}], ids=["touch", "mouse"]
)
def test_double_tap_on_a_navigation_button_changes_no_answer(
    experiment, start_rater, tmp_path, button, device
):
    rater = start_rater(experiment.write_study()[1], **device)
    page = rater.page
    for _ in range(3):
        rater.answer_first_part()
    for _ in range(2):
        rater.press_button("Back")
    before = rater.save_response(tmp_path / "saved.json")["answers"]
    page.set_viewport_size({"width": 360, "height": 440})  # so that scrolling moves an image under the button
    locator = page.get_by_role("button", name=button)
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    point = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
    tap = page.touchscreen.tap if device is PHONE else page.mouse.click
    tap(*point)
    tap(*point)
    assert page.evaluate("point => Boolean(document.elementFromPoint(...point).closest('.frame'))", point)
    assert f"pair {3 if button == 'Next' else 1} of" in page.inner_text("#position")
    assert rater.save_response(tmp_path / "saved.json")["answers"] == before
