"""The report's tables for blind studies. Studies are never pooled: each has separate rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

import pandas as pd

from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.metrics import horizon
from anchorcomp.evaluation.results import Results
from anchorcomp.evaluation.statistics import (
    Estimate,
    MetricValue,
    Missing,
    estimate_mean,
    replace_nan_estimate,
)
from anchorcomp.report.table import Cell, Column, Table
from anchorcomp.study.key import Study, read_studies
from anchorcomp.study.responses import (
    TIE,
    InvalidResponseError,
    StoredResponses,
    describe_response,
    read_stored_responses,
    select_latest_responses,
)
from anchorcomp.study.statistics import (
    QUESTIONS,
    CrossedBootstrap,
    Ratings,
    collect_ratings,
    compute_krippendorff_alpha,
)

MIN_RATERS = MIN_CLUSTERS = 3
HORIZON_TOLERANCE = 0.05
_INTERVAL_NOTE = "Brackets: 95% bootstrap intervals, over both raters and seeds (or layouts)."
_REQUEST_COLUMN_PREFIXES = ("seed", "series", "level", "target_", "regions")  # the others are measurements

type Rows = Iterator[list[Cell]]


def build_study_tables(settings: Settings, results: Results) -> list[Table]:
    """Return the tables of the studies that have merged responses."""
    scores = results.rows.assign(model=results.rows["category"] + "-" + results.rows["variant"])
    tables: dict[str, Table] = {}
    for study in read_studies(settings.output_directory).values():
        if stored := read_stored_responses(settings.output_directory, study):
            for table in _build_tables(settings, study, stored, scores):
                previous_rows = tables[table.name].rows if table.name in tables else []
                rows = previous_rows + [[study.id, *row] for row in table.rows]
                tables[table.name] = replace(table, columns=[Column("Study"), *table.columns], rows=rows)
    return list(tables.values())


def _build_tables(
    settings: Settings, study: Study, stored: StoredResponses, scores: pd.DataFrame
) -> list[Table]:
    responses = select_latest_responses(stored).values()
    ratings = collect_ratings(study, responses, scores)
    extent = Table(
        "study-extent",
        "What was rated",
        "A pair is excluded, with every answer to it, if either image was regenerated since the study was "
        "written or is not in this report.",
        [*map(Column, ["Suite", "Raters", "Pairs shown", "Pairs left out"])],
        [[study.suite, len(responses), len(study.pairs), len(study.pairs) - ratings.valid_pair_count]],
    )
    if not ratings.valid_pair_count:
        return [extent, _build_file_table(stored)]
    marks = ratings.marks.join(scores, on="row")
    return [
        extent,
        Table(
            "study-wins",
            "Win rates",
            "How often raters chose A over B, with a tie as half a win: 0.5 is no preference. "
            f"{_INTERVAL_NOTE}",
            [
                *map(Column, ["Question", "A", "B", "Pairs", "A won", "Tied", "B won"]),
                Column("Win rate of A", 2),
            ],
            list(_iter_win_rows(study, ratings, scores)),
        ),
        Table(
            "study-agreement",
            "Agreement between raters",
            "Krippendorff's alpha is 1 for full agreement and 0 for chance agreement. It is on an interval "
            f"scale for heights, and nominal for the rest. Heights within {HORIZON_TOLERANCE} are the same "
            "answer. Items are those that two or more raters answered. Brackets: 95% bootstrap intervals "
            "over seeds (or layouts), for these raters.",
            [Column("Question"), Column("Items"), Column("Alpha ↑", 2), Column("Same answer ↑", 2)],
            list(_iter_agreement_rows(ratings)),
        ),
        Table(
            "study-metrics",
            "Automatic metrics against the raters' choices",
            "Kendall's tau within pairs: 1 if raters always chose the image with the higher value, -1 if "
            f"always the lower, so an error should be negative. {_INTERVAL_NOTE}",
            [Column("Metric"), *(Column(title, 2) for title in QUESTIONS.values())],
            list(_iter_metric_rows(study, ratings, scores)),
        ),
        Table(
            "study-horizons",
            "Measured against marked horizon",
            "Raters marked horizons before they saw any request. Same presence is how often detector and "
            "rater agree on whether there is one; the other columns are over the marks where both found "
            f"one. {_INTERVAL_NOTE}",
            [
                *map(Column, ["Detector", "Answers"]),
                Column("Same presence ↑", 2),
                Column("Pearson's r ↑", 2),
                Column("Mean gap ↓"),
                Column(f"Within {HORIZON_TOLERANCE} ↑", 2),
            ],
            list(_iter_detector_rows(settings, marks)),
        ),
        Table(
            "study-control",
            "Requested against marked horizon",
            f"The mean error by the raters' marks, and by the {settings.evaluate.judge} detector on the same "
            f"images. No horizon counts as an error of {horizon.MISSED_ERROR}. {_INTERVAL_NOTE}",
            [*map(Column, ["Model", "Answers", "Marked error ↓", "Measured error ↓", "Marked as none ↓"])],
            list(_iter_control_rows(study, marks)) if study.pairs[0][0].target_y is not None else [],
        ),
        _build_file_table(stored),
    ]


def _iter_win_rows(study: Study, ratings: Ratings, scores: pd.DataFrame) -> Rows:
    first, second = (ratings.choices[side].map(scores["model"]) for side in ("first", "second"))
    compared_models = [{image.model for image in pair} for pair in study.pairs]
    for question, title in QUESTIONS.items():
        for a, b in combinations(study.models, 2):
            if {a, b} in compared_models:
                is_comparison = first.isin([a, b]) & second.isin([a, b])
                choices = ratings.choices[is_comparison & (ratings.choices["question"] == question)]
                preference = choices["preference"].where(first == a, -choices["preference"])
                counts = [int((preference == value).sum()) for value in (1, 0, -1)]
                win_rate = _estimate_crossed(CrossedBootstrap.estimate_rate, choices, (preference + 1) / 2)
                yield [title, a, b, choices["first"].nunique(), *counts, win_rate]


def _iter_agreement_rows(ratings: Ratings) -> Rows:
    for question, title in QUESTIONS.items():
        choices = ratings.choices[ratings.choices["question"] == question]
        answers = choices.assign(unit=choices["first"], value=choices["preference"])
        yield [title, *_compute_agreement(answers, nominal=True)]
    marks = ratings.marks
    presence = marks.assign(unit=marks["row"], value=marks["y"].notna())
    yield ["Whether there is a horizon", *_compute_agreement(presence, nominal=True)]
    heights = marks.assign(unit=marks["row"], value=marks["y"]).dropna()
    yield ["Height of the horizon", *_compute_agreement(heights, nominal=False)]


def _compute_agreement(answers: pd.DataFrame, *, nominal: bool) -> list[Cell]:
    """Return the number of units with several `answers`, their alpha, and their pairwise agreement."""
    answers = answers[answers.duplicated("unit", keep=False)]
    if answers.empty:
        return [0, *[Missing("Agreement needs two or more raters who answered the same item.")] * 2]
    unit_count = answers["unit"].nunique()
    if missing := _check_sample_size(answers, min_raters=2):
        return [unit_count, missing, missing]
    units = answers.groupby("unit")
    alpha = compute_krippendorff_alpha(answers["value"], answers["unit"], answers["cluster"], nominal=nominal)
    return [
        unit_count,
        replace_nan_estimate(alpha, "Every answer is the same, so chance agreement is undefined."),
        estimate_mean(units["value"].apply(_compute_agreeing_fraction), units["cluster"].first()),
    ]


def _compute_agreeing_fraction(answers: pd.Series) -> float:
    values, count = answers.to_numpy(float), len(answers)
    agreeing_count = (abs(values[:, None] - values).round(6) <= HORIZON_TOLERANCE).sum() - count
    return agreeing_count / (count * (count - 1))


def _iter_metric_rows(study: Study, ratings: Ratings, scores: pd.DataFrame) -> Rows:
    numeric = scores.infer_objects().select_dtypes(["number", "bool"]).astype(float).dropna(axis=1, how="all")
    for name in (name for name in numeric if not name.startswith(_REQUEST_COLUMN_PREFIXES)):
        cells: list[Cell] = []
        for question in QUESTIONS:
            choices = ratings.choices[ratings.choices["question"] == question]
            differences = choices["first"].map(numeric[name]) - choices["second"].map(numeric[name])
            cells.append(
                Missing(f"Not every image shown from suite {study.suite} has this value.")
                if differences.isna().any()
                else _estimate_crossed(
                    CrossedBootstrap.estimate_tau, choices, differences, choices["preference"]
                )
            )
        yield [name, *cells]


def _iter_detector_rows(settings: Settings, marks: pd.DataFrame) -> Rows:
    for prefix, name in ((horizon.EVALUATOR, settings.evaluate.judge), (horizon.PAPER, "paper")):
        if marks[f"{prefix}horizon_y"].notna().any():
            is_detected, is_marked = horizon.get_detection_mask(marks, prefix), marks["y"].notna()
            matched = marks[is_detected & is_marked]
            measured = matched[f"{prefix}horizon_y"]
            distances = (measured - matched["y"]).abs()
            yield [
                name,
                len(marks),
                _estimate_crossed(CrossedBootstrap.estimate_rate, marks, is_detected == is_marked),
                _estimate_crossed(CrossedBootstrap.estimate_correlation, matched, measured, matched["y"]),
                _estimate_crossed(CrossedBootstrap.estimate_mean, matched, distances),
                _estimate_crossed(CrossedBootstrap.estimate_rate, matched, distances <= HORIZON_TOLERANCE),
            ]


def _iter_control_rows(study: Study, marks: pd.DataFrame) -> Rows:
    for model in study.models:
        rows = marks[marks["model"] == model]
        marked_errors = (rows["y"] - rows["target_y"]).abs().fillna(horizon.MISSED_ERROR)
        yield [
            model,
            len(rows),
            _estimate_crossed(CrossedBootstrap.estimate_mean, rows, marked_errors),
            _estimate_crossed(CrossedBootstrap.estimate_mean, rows, horizon.compute_errors(rows)),
            _estimate_crossed(CrossedBootstrap.estimate_rate, rows, rows["y"].isna()),
        ]


def _build_file_table(stored: StoredResponses) -> Table:
    rows: list[list[Cell]] = []
    for path, response in stored.items():
        if isinstance(response, InvalidResponseError):
            rows.append(["", path.name, None, *describe_response(path, stored)])
            continue
        chose_left = [
            choice == answer.left
            for answer in response.answers
            for choice in (answer.better, answer.follows)
            if choice not in (None, TIE)
        ]
        left_fraction = sum(chose_left) / len(chose_left) if chose_left else None
        rows.append([response.pseudonym, path.name, left_fraction, *describe_response(path, stored)])
    return Table(
        "study-files",
        "Returned files",
        "Sides are random, so an attentive rater chooses the left image about half the time.",
        [Column("Rater"), Column("Kept as"), Column("Chose left", 2), Column("State"), Column("What counts")],
        sorted(rows, key=lambda row: str(row[0])),
    )


def _estimate_crossed(
    method: Callable[..., Estimate], answers: pd.DataFrame, *values: pd.Series
) -> MetricValue:
    """Apply `method` of CrossedBootstrap to `values`, if `answers` has enough raters and clusters."""
    return _check_sample_size(answers, min_raters=MIN_RATERS) or replace_nan_estimate(
        method(CrossedBootstrap(answers["rater"], answers["cluster"]), *values),
        "A correlation needs both the metric and the answers to vary.",
    )


def _check_sample_size(answers: pd.DataFrame, *, min_raters: int) -> Missing | None:
    minimums = (("rater", min_raters, "raters"), ("cluster", MIN_CLUSTERS, "seeds or layouts"))
    for column, minimum, description in minimums:
        if (count := answers[column].nunique()) < minimum:
            return Missing(
                f"This needs answers from {minimum} or more {description}, and has them from {count}."
            )
    return None
