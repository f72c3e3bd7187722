"""A table of results, and its Markdown, CSV and LaTeX forms."""

import csv
import io
import re
from dataclasses import dataclass

from anchorcomp.data.cells import escape_cell
from anchorcomp.evaluation.statistics import Estimate, Missing

Cell = str | int | float | Estimate | Missing | None  # None: the column does not apply to this row


@dataclass(frozen=True)
class Column:
    name: str
    digits: int = 3
    csv_name: str = ""  # if it differs from `name`; users' scripts depend on the CSV headers


MODEL, IMAGES = Column("Model"), Column("Images", csv_name="Pictures")
KID = Column("KID ↓", 2, "Kernel distance")
NOISE_ROW = "noise (control)"
SEED_INTERVALS = "Brackets: 95% bootstrap intervals over seeds."
PAIRED_INTERVALS = "Brackets: 95% bootstrap intervals, with both models resampled together."


def format_photo_label(category: str) -> str:
    """Return the label of the row of `category`'s held-out photos."""
    return f"{category} photos (held out)"


@dataclass(frozen=True)
class FormattedCell:
    """A cell as a reader sees it."""

    text: str
    interval: str = ""
    note: int = 0  # the number of the reason for "n/a"
    is_number: bool = True


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    caption: str
    columns: list[Column]
    rows: list[list[Cell]]
    warnings: tuple[str, ...] = ()

    @property
    def reasons(self) -> list[str]:
        return list(
            dict.fromkeys(cell.reason for row in self.rows for cell in row if isinstance(cell, Missing))
        )

    @property
    def numeric_columns(self) -> list[bool]:
        return [not any(isinstance(cell, str) for cell in cells) for cells in zip(*self.rows, strict=True)]

    def format_rows(self) -> list[list[FormattedCell]]:
        reasons = self.reasons
        return [
            [
                _format_cell(cell, column.digits, reasons)
                for cell, column in zip(row, self.columns, strict=True)
            ]
            for row in self.rows
        ]


def _format_cell(cell: Cell, digits: int, reasons: list[str]) -> FormattedCell:
    def format_number(value: float) -> str:
        return f"{value:z.{digits}f}"

    match cell:
        case Estimate(interval=(low, high)):
            return FormattedCell(format_number(cell.value), f"[{format_number(low)}, {format_number(high)}]")
        case Estimate():
            return FormattedCell(format_number(cell.value))
        case Missing():
            return FormattedCell("n/a", note=reasons.index(cell.reason) + 1)
        case float():
            return FormattedCell(format_number(cell))
        case str():
            return FormattedCell(" ".join(cell.split()), is_number=False)
    return FormattedCell("" if cell is None else str(cell))


_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$"}
)


def format_markdown(table: Table) -> str:
    def format_cell(formatted: FormattedCell) -> str:
        text = formatted.text if formatted.is_number else escape_markdown(formatted.text)
        return " ".join(
            filter(None, [text, formatted.interval, f"({formatted.note})" if formatted.note else ""])
        )

    grid = [
        [escape_markdown(column.name) for column in table.columns],
        ["---:" if is_numeric else "---" for is_numeric in table.numeric_columns],
        *([format_cell(formatted) for formatted in row] for row in table.format_rows()),
    ]
    paragraphs = [
        f"**{escape_markdown(table.title)}.** {escape_markdown(table.caption)}",
        "\n".join(f"| {' | '.join(row)} |" for row in grid),
        *map(escape_markdown, _list_footnotes(table)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def format_csv(table: Table) -> str:
    """Return `table` as CSV. An interval takes two more columns; the last holds reasons and warnings."""
    has_intervals = [
        any(isinstance(cell, Estimate) for cell in cells) for cells in zip(*table.rows, strict=True)
    ]
    names = [column.csv_name or column.name.rstrip(" ↑↓") for column in table.columns]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    column_suffixes = [["", " low", " high"] if has_interval else [""] for has_interval in has_intervals]
    writer.writerow(
        [
            *(
                name + suffix
                for name, suffixes in zip(names, column_suffixes, strict=True)
                for suffix in suffixes
            ),
            "Notes",
        ]
    )
    for row in table.rows:
        fields = [
            field
            for cell, suffixes in zip(row, column_suffixes, strict=True)
            for field in _split_cell(cell)[: len(suffixes)]
        ]
        notes = [
            f"{name}: {cell.reason}"
            for name, cell in zip(names, row, strict=True)
            if isinstance(cell, Missing)
        ]
        writer.writerow([*fields, escape_cell(" ".join([*notes, *table.warnings]))])
    return text.getvalue()


def format_latex(table: Table) -> str:
    def format_cell(formatted: FormattedCell) -> str:
        if formatted.note:
            return f"n/a$^{{({formatted.note})}}$"
        if not formatted.is_number or not formatted.text:
            return _escape_latex(formatted.text)
        return f"${formatted.text}$" + (
            f" {{\\scriptsize ${formatted.interval}$}}" if formatted.interval else ""
        )

    caption = _escape_latex(" ".join([f"{table.title}.", table.caption, *_list_footnotes(table)]))
    alignments = "".join("r" if is_numeric else "l" for is_numeric in table.numeric_columns)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\centering",
        f"\\caption{{{caption}}}",
        f"\\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        f"\\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(_escape_latex(column.name) for column in table.columns) + r" \\",
        r"\midrule",
        *(" & ".join(map(format_cell, row)) + r" \\" for row in table.format_rows()),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


FORMATTERS = {"md": format_markdown, "csv": format_csv, "tex": format_latex}


def _list_footnotes(table: Table) -> list[str]:
    notes = [f"({number}) {reason}" for number, reason in enumerate(table.reasons, 1)]
    return notes + [f"Warning: {warning}" for warning in table.warnings]


def _split_cell(cell: Cell) -> list[str | float | None]:
    match cell:
        case Estimate():
            return [
                value if value is None else round(value, 6)
                for value in (cell.value, *(cell.interval or [None] * 2))
            ]
        case Missing():
            return ["n/a", None, None]
        case str():
            return [escape_cell(cell), None, None]
    return [cell and round(cell, 6), None, None]


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)
