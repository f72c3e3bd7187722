import numpy as np
import pytest

from anchorcomp.evaluation.scores import Scores, read_scores, write_scores
from anchorcomp.evaluation.suites import get_scores_path
from anchorcomp.utils.errors import UserError


@pytest.fixture
def paths(tmp_path):
    """The JSON file and the two feature files of one task."""
    features = np.ones((2, 40), np.float32)
    scores = Scores([{"file": "a"}, {"file": "b"}], features, inception=features)
    return write_scores(get_scores_path(tmp_path, "shard"), "digest", scores)


@pytest.mark.parametrize("index", [0, 1, 2])
@pytest.mark.parametrize("length", [0, 3, 20, -10])
def test_truncated_file_is_named(paths, index, length):
    paths[index].write_bytes(paths[index].read_bytes()[:length])
    with pytest.raises(UserError, match=paths[index].name):
        read_scores(paths[0], "digest")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "format version 2"),
        ('{"version": 1}', "is damaged"),
        ('{"version": 1, "digest": "digest", "hardware": {}, "rows": [1]}', "is damaged"),
        ('{"version": 1, "digest": "other", "hardware": {}, "rows": []}', "is stale"),
    ],
)
def test_newer_incomplete_or_stale_file_is_named(paths, text, message):
    paths[0].write_text(text)
    with pytest.raises(UserError, match=f"shard.json.*{message}"):
        read_scores(paths[0], "digest")
