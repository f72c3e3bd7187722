"""An experiment of two-colour images with exact horizons, and raters who answer by a rule."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from anchorcomp.config.loader import load_settings, save_settings
from anchorcomp.evaluation.metrics.horizon import compute_errors
from anchorcomp.evaluation.prompts import Prompt
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.results import Results, write_results
from anchorcomp.evaluation.suites import RESULT_COLUMNS, Suite
from anchorcomp.report import study_tables
from anchorcomp.sampling.metadata import compute_pixel_digest, write_image
from anchorcomp.study import responses
from anchorcomp.study.page import write_study

# Each variant's horizon offset from the target, and its contrast, by which the raters rate quality.
OFFSET = {"placed": 0.0, "paper": 0.125, "lora": 0.25}
CONTRAST = {"placed": 0.2, "paper": 0.2, "lora": 0.3}
PROMPT = '=1+1 </script><img src=x onerror="document.title=1"> & é'


class Experiment:
    def __init__(self, output_directory, *arguments):
        self.output_directory = output_directory
        self.settings = load_settings(
            ["preset=demo", "variant=placed,paper,lora", f"out={output_directory}", *arguments]
        )
        save_settings(self.settings)
        self.response_directory = output_directory.parent / "responses"
        self.response_directory.mkdir(exist_ok=True)
        self.generate_images()

    def create_suite(self, model):
        name = create_protocol(self.settings).main_suite
        if name == "layout":
            return Suite(name, [Prompt(PROMPT, "", f"{number}.jpg") for number in range(3)], 6, [None])
        sizes = [[0.25, 0.125]] * (name == "subject")
        hold_seed = model.variant != "lora"
        return Suite(name, [Prompt(PROMPT, "")], 6, [0.25, 0.375, 0.5], hold_seed=hold_seed, sizes=sizes)

    def generate_images(self, **tints):
        """Write images and results. `tints` changes a variant's pixels and not its file names."""
        rows = []
        for model in self.settings.models:
            for sample in self.create_suite(model).list_samples():
                y = (sample.target_y or 0.5) + OFFSET[model.variant]
                rgb = np.full((32, 64, 3), (120, 170, 230), np.uint8)
                rgb[round(32 * y) :] = (4 * len(rows), 90, tints.get(model.variant, 40))
                row = {
                    **asdict(model),
                    **asdict(sample),
                }
                row["file"] = f"pictures/{model.name}/{sample.suite}/{sample.name}.png"
                write_image(self.output_directory / row["file"], rgb, row)
                scores = {"horizon_y": y, "horizon_conf": 0.9, "contrast": CONTRAST[model.variant]}
                pixels = compute_pixel_digest(rgb)
                rows.append({**row, **scores, "pixels": pixels, "problems": {}, "overlaps": None})
        frame = pd.DataFrame(
            rows, columns=[*RESULT_COLUMNS, *create_protocol(self.settings).columns, "overlaps", "skyline"]
        )
        frame = frame.astype({"target_y": float})
        self.rows = frame.assign(error=compute_errors(frame).where(frame["target_y"].notna()))
        self.write_results()

    def write_results(self):
        write_results(self.output_directory / "report" / "results.csv", self.rows)

    def write_study(self, count=9, seed=0):
        return write_study(self.settings, pair_count=count, seed=seed)

    def get_row(self, image):
        return self.rows.set_index("file").loc[image.file]

    def answer_accurately(self, pair):
        """Return the answer for `pair` that agrees with the metrics."""
        a, b = map(self.get_row, pair)
        return {
            "horizons": [a["horizon_y"], b["horizon_y"]],
            "better": ["b", "tie", "a"][int(np.sign(a["contrast"] - b["contrast"])) + 1],
            "follows": "a" if a["error"] < b["error"] else "b",
        }

    def write_response(self, study, rater, file=None, *, rule=None, answered_pairs=None, **changes):
        """Write the file of `rater`, with only the first `answered_pairs` pairs answered."""
        blank = {"horizons": [None, None], "better": None, "follows": None}
        entries = [(rule or self.answer_accurately)(pair) for pair in study.pairs[:answered_pairs]]
        entries += [blank] * (len(study.pairs) - len(entries))
        content = {
            **{"format": responses.FORMAT, "version": 1, "study": study.id},
            **{"rater": rater, "name": rater.title(), "revision": 100},
            "answers": [{"pair": number, "left": "a", **entry} for number, entry in enumerate(entries)],
        }
        path = self.response_directory / (file or f"{rater}.json")
        path.write_text(json.dumps(content | changes, indent=1))
        return path

    def build_tables(self):
        results = Results(self.rows, None, None, None, None, {})
        return {table.name: table for table in study_tables.build_study_tables(self.settings, results)}

    def get_cells(self, name, keys=1):
        """Return the cell values of table `name`, keyed by the first `keys` cells after the study id."""
        rows = [[getattr(cell, "value", cell) for cell in row[1:]] for row in self.build_tables()[name].rows]
        return {row[0] if keys == 1 else tuple(row[:keys]): row[keys:] for row in rows}


@pytest.fixture
def create_experiment(tmp_path):
    return lambda *arguments: Experiment(tmp_path / "out", *arguments)


@pytest.fixture
def experiment(create_experiment):
    return create_experiment()
