import pytest

from anchorcomp.config.loader import load_settings, save_settings
from anchorcomp.config.site import Site, load_site
from anchorcomp.utils.errors import UserError


@pytest.fixture
def load_profile(tmp_path):
    def load_text(text):
        (tmp_path / "site.yaml").write_text(text)
        return load_site(str(tmp_path / "site.yaml"))

    return load_text


def test_default_profile_lists_the_defaults():
    assert load_site("default") == Site()
    assert load_site("local").gpu.partition == "gpu"


def test_nulls_are_empty_and_other_values_stay_as_typed(load_profile):
    site = load_profile("account: null\nqos: ~\ncpu:\n  # cpus: 2\ngpu_type: 010\nsetup: export DEVICES=0,1")
    assert (site.account, site.qos, site.cpu.cpus, site.gpu_type) == ("", "", 4, "010")
    assert site.setup == ["export DEVICES=0,1"]


def test_setup_lines_stay_as_written(load_profile):
    line = "export NCCL_IB_HCA=mlx5_0,mlx5_1 TMPDIR=${SCRATCH}"
    assert load_profile(f"setup:\n  - {line}\n").setup == [line]


def test_merge_key_copies_a_section(load_profile):
    site = load_profile("cpu: &both {minutes: 30, cpus: 2}\ngpu: {<<: *both, cpus: 8}")
    assert (site.gpu.minutes, site.gpu.cpus) == (30, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acount: lab", "Did you mean account"),
        ("gpu: {minutes: 2}", "leaves no time before the warning"),
        ("gpu: {cpus: 0}", "gpu.cpus=0 must be at least 1"),
        ("cpu: {options: {--mem: 1G}}", "without its leading dashes"),
        ("cpu: {options: {array: 1-2}}", "set by anchorcomp"),
        ('account: "lab\\necho"', "account=.* must be one line"),
        ("array_limit: many", "array_limit=many"),
        ("cpu: {cpus: 2}\ncpu: {minutes: 30}", "`cpu` occurs 2 times"),
        ("setup: [[a, b]]", "setup has a list where"),
        ("account:\xa0a\nqos: b", "no-break space"),
    ],
)
def test_invalid_profile_is_rejected_with_its_file_and_cause(load_profile, text, message):
    with pytest.raises(UserError, match=f"site.yaml: .*{message}"):
        load_profile(text)


def test_site_arguments_override_the_profile_and_are_stored(tmp_path):
    overrides = ["site.account=lab", "site.gpu.minutes=480", "site.setup=export A=0,1"]
    save_settings(load_settings([f"out={tmp_path}", "site=local", *overrides]))
    settings = load_settings([f"out={tmp_path}", "site.account=other"])
    site = load_site(settings.site, settings.site_overrides)
    assert (site.account, site.gpu.minutes, site.gpu.partition) == ("other", 480, "gpu")
    assert site.setup == ["export A=0,1"]
