import csv
import io

import numpy as np

from anchorcomp.evaluation.statistics import Estimate, Missing
from anchorcomp.report.table import Column, Table, format_csv, format_latex, format_markdown

ERROR = Estimate(np.array([0.02, *np.linspace(0, 0.04, 2001)]))
NAME = "=a_b|<i> 5% \\input{x}"
TABLE = Table(
    "errors",
    "Errors",
    "Of R&D.",
    [Column("Model"), Column("Images"), Column("Error ↓")],
    [[NAME, 60, ERROR], ["broken", 60, Missing("No weights.")], ["theirs", None, -0.0001]],
    ("Two are the same.",),
)


def test_markdown_shows_intervals_reasons_and_warnings_and_keeps_text_as_text():
    assert format_markdown(TABLE).splitlines()[2:] == [
        "| Model | Images | Error ↓ |",
        "| --- | ---: | ---: |",
        r"| =a\_b\|\<i\> 5% \\input{x} | 60 | 0.020 [0.001, 0.039] |",
        "| broken | 60 | n/a (1) |",
        "| theirs |  | 0.000 |",
        "",
        "(1) No weights.",
        "",
        "Warning: Two are the same.",
    ]


def test_csv_has_numbers_in_columns_of_their_own_and_no_formula():
    assert list(csv.reader(io.StringIO(format_csv(TABLE)))) == [
        ["Model", "Images", "Error", "Error low", "Error high", "Notes"],
        [f"'{NAME}", "60", "0.02", "0.001", "0.039", "Two are the same."],
        ["broken", "60", "n/a", "", "", "Error: No weights. Two are the same."],
        ["theirs", "", "-0.0001", "", "", "Two are the same."],
    ]


def test_latex_is_ascii_and_keeps_text_as_text():
    text = format_latex(TABLE)
    assert text.isascii()
    assert r"\caption{Errors. Of R\&D. (1) No weights. Warning: Two are the same.}" in text
    name = r"=a\_b\textbar{}\textless{}i\textgreater{} 5\% \textbackslash{}input\{x\}"
    assert name + r" & $60$ & $0.020$ {\scriptsize $[0.001, 0.039]$} \\" in text.splitlines()
