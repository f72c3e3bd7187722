from dataclasses import replace

import pytest

from anchorcomp.cluster import slurm
from anchorcomp.cluster.resources import SlurmTarget, list_candidate_requests
from anchorcomp.config.loader import load_settings
from anchorcomp.config.site import JobSettings, Site
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.errors import UserError

TRAIN_STEP = Step("train", (Task("train", "x", ""),), gpu=True)
CPU = "batch*|1|(null)|2|8000|30:00|10|up"
V100 = "old|1|gpu:v100:4(S:0-1)|32|190000|2-00:00:00|4|up"
A100 = "rush|9|gpu:a100:8|64|500000|infinite|2|up\nnew|1|nvme:1,gpu:a100:8(S:0-1)|64|500000|1:30:00|2|up"


def format_gpu_partition(name, time_limit="2-00:00:00", availability="up"):
    return f"{name}|1|gpu:a100:8|64|500000|{time_limit}|2|{availability}"


@pytest.fixture
def get_request(tmp_path, monkeypatch):
    def get_request(sinfo_lines, *arguments, site=None, partition="", hidden_lines=()):
        def run_sinfo(*command, cluster):
            return "\n".join(["CLUSTER: west", *(hidden_lines if "--all" in command else ()), *sinfo_lines])

        monkeypatch.setattr(slurm, "run_command", run_sinfo)
        settings = load_settings([f"out={tmp_path}", *arguments])
        target = SlurmTarget(site=site or Site(), partition=partition).query_nodes()
        return list_candidate_requests(settings, TRAIN_STEP, target)[0]

    return get_request


def test_the_gpu_partition_with_the_lowest_priority_tier_is_selected(get_request):
    assert get_request([CPU, V100, A100], "train.processes=2", "train.nodes=2").options == {
        "partition": "new",
        "gres": "gpu:a100:2",
        "nodes": 2,
        "cpus-per-task": 8,
        "mem": "32768M",
        "time": 90,
    }


def test_hidden_down_and_debug_partitions_are_not_selected_automatically(get_request):
    lines = [CPU, format_gpu_partition("debug", "15:00"), format_gpu_partition("closed", availability="down")]
    lines += [format_gpu_partition("short", "2:00:00"), format_gpu_partition("gpu")]
    hidden_lines = [format_gpu_partition("private")]
    assert get_request(lines, hidden_lines=hidden_lines).options["partition"] == "gpu"
    assert (
        get_request(lines, hidden_lines=hidden_lines, partition="private").options["partition"] == "private"
    )
    assert "not up" in get_request(lines, partition="closed").summary


def test_sbatch_partition_applies_if_it_has_the_gpus(get_request, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "rush")
    assert get_request([CPU, A100]).options["partition"] == "rush"
    monkeypatch.setenv("SBATCH_PARTITION", "batch")
    assert get_request([CPU, A100]).options["partition"] == "new"


def test_a_short_time_limit_shortens_the_warning_or_is_rejected(get_request):
    request = get_request([format_gpu_partition("debug", "2:00")])
    assert (request.options["time"], request.warning_seconds) == (2, 30)
    for time_limit in ("1:00", "0:30"):
        with pytest.raises(UserError, match="leaves no time before the warning"):
            get_request([format_gpu_partition("debug", time_limit)])


def test_an_explicit_partition_without_gpus_runs_on_cpus_within_its_limits(get_request):
    options = get_request([CPU, A100], partition="batch").options
    assert options == {"partition": "batch", "nodes": 1, "cpus-per-task": 2, "mem": "8000M", "time": 30}


def test_only_the_small_base_falls_back_to_cpus_automatically(get_request):
    assert "gres" not in get_request([CPU], "base=small").options
    with pytest.raises(UserError, match="available: no GPUs"):
        get_request([CPU])
    with pytest.raises(UserError, match=r"v100 in old.*gpu_type"):
        get_request([CPU, V100], partition="old")


def test_the_site_profile_controls_how_gpus_and_memory_are_requested(get_request):
    site = Site(account="lab", gpu_type="", gpu_option="gpus-per-node", gpu=JobSettings(memory_gb=0))
    options = get_request([CPU, V100], site=site).options
    assert (options["account"], options["partition"], options["gpus-per-node"]) == ("lab", "old", "1")
    assert not {"mem", "gres"} & options.keys()
    job = JobSettings(options={"constraint": "gpu", "mem-per-cpu": "2G"})
    options = get_request([CPU], site=replace(site, gpu_option="none", gpu=job)).options
    assert options["constraint"] == "gpu" and "mem" not in options


def test_more_nodes_than_the_partition_has_are_rejected(get_request):
    with pytest.raises(UserError, match="partition new has 2"):
        get_request([CPU, A100], "train.nodes=4")


@pytest.mark.parametrize(
    ("time_limit", "expected"),
    [("90", 90), ("2:30", 2), ("1:30:00", 90), ("1-2", 1560), ("1-0:05", 1445), ("infinite", None)],
)
def test_every_slurm_time_format_is_parsed(time_limit, expected):
    assert slurm.parse_minutes(time_limit) == expected
