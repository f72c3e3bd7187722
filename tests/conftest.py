import os
import shutil
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from anchorcomp.cluster import slurm

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

TINY = """
    preset=demo scenes.count=24 variant=placed extract.shard_size=12
    small_base.vae_steps=4 small_base.steps=8 small_base.batch=4 small_base.channels=16,16,16
    small_base.learning_rate=0.05
    train.width=64 train.height=32 train.shard_size=12 train.steps=6 train.warmup=2 train.batch=4
    train.checkpoint_every=2 train.validate_every=3
    variants.placed.recipe.min_confidence=0 variants.placed.sampler.steps=2 variants.paper.sampler.steps=2
    generate.width=64 generate.height=32 generate.seeds=3 generate.targets=0.3,0.7 generate.batch=2
    generate.shard_size=4 generate.validation_seeds=1 evaluate.noise_pictures=2
    generate.shape_seeds=0
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file on one xdist worker, for its fixtures, and all Slurm tests on one, which preempt."""
    for item in items:
        group = "slurm" if "cluster" in item.fixturenames else item.path.as_posix()
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def shared():
    """The directory of public data and model configs beside the checkout."""
    path = Path(__file__).parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("needs the data in ../shared")
    return path


@pytest.fixture(scope="session")
def cluster():
    """Require the local test cluster. These tests preempt jobs, so they must not run on a real one."""
    conf = os.environ.get("SLURM_CONF")
    if not conf or not Path(conf).with_name(".slurm-local").exists():
        pytest.skip("needs the cluster from slurm/slurm-local.sh, with SLURM_CONF set")
    try:
        slurm.read_nodes()
    except slurm.SlurmError as error:
        pytest.skip(f"no cluster answers: {error}")


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, as a Playwright browser."""
    program = shutil.which("chromium")
    if not program:
        pytest.skip("needs the chromium program")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def tiny():
    """All settings but `out=` of an experiment that runs in seconds, with arrays of several tasks."""
    return TINY.split()


@pytest.fixture(scope="session")
def small_base():
    """The directory of a briefly trained small base. Do not modify it."""
    return Path(__file__).parent / "stored/version-0.2.0/experiment/base"


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    """The directory of a tiny base with random weights, by family."""
    from tests.tiny_bases import write_base

    @cache
    def write_once(family="sd1"):
        directory = tmp_path_factory.mktemp(family) / "base"
        write_base(directory, family)
        return directory

    return write_once


@pytest.fixture(scope="session")
def adapter_of(base_of):
    """Return the directory of a tiny adapter, beside its base as in an experiment. Do not modify it."""
    from tests.tiny_adapters import write_random_adapter

    @cache
    def write_once(kind="placed", family="sd1"):
        directory = base_of(family).parent / "adapters" / kind
        write_random_adapter(directory, kind, base_of(family))
        return directory

    return write_once


@pytest.fixture
def pipe_of(base_of):
    """Load the stock pipeline of a tiny base."""
    from diffusers import DiffusionPipeline

    def load_pipeline(family="sd1", **options):
        pipe = DiffusionPipeline.from_pretrained(base_of(family), **options)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return load_pipeline


@pytest.fixture(scope="session")
def run_stages():
    """Run a command's unfinished tasks in this process, without the cluster layer. Return the settings."""
    import torch

    from anchorcomp.config.loader import load_settings
    from anchorcomp.stages import plan
    from anchorcomp.stages.outputs import prepare_output_directory, prepare_task
    from anchorcomp.stages.task import TaskContext
    from anchorcomp.utils.progress import Progress

    def run_command(command, *arguments, progress=None):
        torch.set_num_threads(1)  # runs are compared bit for bit, and other tests change this
        settings = load_settings(arguments)
        tasks = [task for step in plan.plan_experiment(settings, command) for task in step.tasks]
        plan.check_tasks(settings, [task for task in tasks if not task.is_done(settings.output_directory)])
        prepare_output_directory(settings)
        for task in tasks:
            if not task.is_done(settings.output_directory):
                context = TaskContext(1, progress or Progress(task.stage))
                prepare_task(settings, task, context.progress)
                task.write_stamp(
                    settings.output_directory, plan.run_stage(settings, task, context), 0, settings
                )
        return settings

    return run_command


@pytest.fixture(scope="session")
def trained(tiny, run_stages, tmp_path_factory):
    """The settings of a tiny experiment with `placed` and `paper` trained. Do not modify it."""
    return run_stages("train", *tiny, "variant=placed,paper", f"out={tmp_path_factory.mktemp('trained')}")
