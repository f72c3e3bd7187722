"""version-1.json holds what release 0.1.0 wrote for the `tiny` experiment, without the weights' values."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from anchorcomp.config.loader import load_settings
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.stages import plan

STORED = json.loads(Path(__file__).with_name("version-1.json").read_bytes())


def test_its_experiment_opens_and_only_the_report_is_made_again(tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps(STORED["settings.json"]))
    header = {"version": 1, "detector": "skyline-1-bbb76f6ac83d", "clip": "", "leftovers": {}}
    (tmp_path / "extract").mkdir()
    (tmp_path / "extract/000-of-002.jsonl").write_text(json.dumps(header))
    for name, digest in STORED["digests"].items():
        (stamp_path := tmp_path / f"stamps/{name}.json").parent.mkdir(parents=True, exist_ok=True)
        stamp_path.write_text(json.dumps({"version": 1, "digest": digest, "outputs": [], "finished": 0}))
    tasks = [task for step in plan.plan_experiment(load_settings([f"out={tmp_path}"])) for task in step.tasks]
    digests = {f"{task.stage}/{task.shard}": task.digest for task in tasks}
    assert digests | {"report/report": ""} == STORED["digests"] | {"report/report": ""}


def test_its_adapter_loads_whole_and_steers(trained, tmp_path):
    (tmp_path / "adapter.json").write_text(json.dumps(STORED["adapter.json"]))
    torch.manual_seed(0)
    weights = {name: 0.2 * torch.randn(shape) for name, shape in STORED["tensors"].items()}
    save_file(weights, tmp_path / "adapter.safetensors")
    sampler = Sampler.load(trained.base_source, tmp_path)
    # The latent prior alone would make the latents depend on the horizon, even without the attention branch.
    settings = replace(sampler.variant.sampler, prime=0)
    high, low = sampler.generate_latents(
        ["desert"] * 2,
        [1, 1],
        [*map(sampler.create_composition, (0.2, 0.8))],
        width=64,
        height=32,
        settings=settings,
    )
    assert not torch.allclose(high, low, atol=1e-3)
