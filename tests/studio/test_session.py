import json

import pytest

from anchorcomp.compose.artist import Artist
from anchorcomp.studio.session import StudioSession
from anchorcomp.utils.errors import UserError


@pytest.mark.parametrize(("family", "has_cfg"), [("z-image", True), ("qwen-image", True), ("flux1", False)])
def test_transformer_generates_an_image_whose_record_loads(adapter_of, tmp_path, family, has_cfg):
    session = StudioSession(Artist(adapter_of("residual", family)), tmp_path)
    controls = session.describe_adapter()["controls"]
    assert {"tilt", "skyline", "guidance"} <= set(controls) and ("cfg" in controls) == has_cfg
    form = {
        "prompt": "ocean",
        "seed": str(2**60),
        "horizon": 0.4,
        "tilt": 3,
        "steps": 2,
        "width": 55,
        "height": 37,
    }
    *_, last_event = session.stream_generation(json.dumps(form))
    session.close()
    assert last_event.get("is_done"), last_event
    content = (session.image_directory / last_event["batch"]["images"][0]["name"]).read_bytes()
    loaded = session.describe_record(content)
    assert [loaded[key] for key in ("seed", "horizon", "tilt", "size")] == [str(2**60), 0.4, 3, [55, 37]]
    with pytest.raises(UserError, match="the file holds no record"):
        session.describe_record(content[:-40])
