import numpy as np
import pytest

from anchorcomp.cli.main import main
from anchorcomp.compose.artist import Artist
from anchorcomp.data.synthetic.scenes import render_scene


@pytest.fixture
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    """Run a command, and return its exit status or error message, and its output."""

    def run_main(arguments, command="draw"):
        with pytest.raises(SystemExit) as exit_info:
            main([command, *arguments.split()])
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_main


@pytest.fixture
def run_draw(run_command, adapter_of):
    return lambda arguments, kind="placed": run_command(
        f"ocean --adapter {adapter_of(kind)} --seed 1 {arguments}"
    )


@pytest.fixture(scope="session")
def render_horizon():
    """Return an image of a given size with its horizon at a given height, or with none."""
    scene = render_scene("desert", 3, (256, 256))

    def render_image(horizon, width, height):
        if horizon is None:
            return np.full((height, width, 3), 40, np.uint8)
        offset = round(scene.horizon_y * 256 - horizon * height)
        return scene.image[(np.arange(height) + offset).clip(0, 255), :width]

    return render_image


@pytest.fixture
def horizon_errors(monkeypatch, render_horizon):
    """Mock a trained model. Maps each seed to its horizon error; any other seed's image has no horizon."""
    errors = {}

    def render_frame(request, frame):
        requested = frame.expand_composition(request.composition).anchor.horizon_y
        horizon = requested + errors[request.seed] if request.seed in errors else None
        return render_horizon(horizon, frame.rendered_width, frame.rendered_height)

    monkeypatch.setattr(
        Artist,
        "_render_frames",
        lambda _, requests, frame, *args: [render_frame(entry, frame) for entry in requests],
    )
    return errors
