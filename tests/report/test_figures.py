import numpy as np

from anchorcomp.report.figures import Figure
from anchorcomp.utils.rendering import Panel


def create_sheet(row_label, column_label, class_name):
    panel = Panel(np.zeros((4, 8, 3), np.uint8))
    labels = {"row_labels": [row_label], "column_labels": ["a lake", column_label]}
    return Figure.from_panels(
        "name", "Title", "Caption.", [[panel] * 2], 8, **labels, legend={class_name: (0, 0, 0)}
    )


def test_text_without_glyphs_is_numbered_in_the_sheet_and_given_in_the_caption():
    figure, expected = create_sheet("海", "夕焼けの海", "café"), create_sheet("Row 1", "Column 2", "Class 1")
    assert figure.files == expected.files and expected.caption == "Caption."
    assert figure.caption == "Caption. Row 1 is 海. Column 2 is 夕焼けの海. Class 1 is café."
