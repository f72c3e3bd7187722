import shutil

import pytest

from anchorcomp.config.loader import save_settings


@pytest.fixture(scope="session")
def refined(trained, tiny, run_stages, tmp_path_factory):
    """The settings of the finished tiny experiment, with a refiner and its ablations. Do not modify it."""
    out = shutil.copytree(trained.output_directory, tmp_path_factory.mktemp("refined") / "out")
    arguments = "refine.steps=4 refine.batch=4 refine.pictures=3 refine.ablations=mse,no-anchor,no-base"
    settings = run_stages("all", *tiny, *arguments.split(), f"out={out}")
    save_settings(settings)
    return settings
