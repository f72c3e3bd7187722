import pytest

from anchorcomp.training.validation import has_converged


@pytest.mark.parametrize(
    ("errors", "validation_count", "expected"),
    [
        ([0.2, 0.01, 0.02, 0.0099], 2, True),
        ([0.2, 0.01, 0.02, 0.009], 2, False),
        ([0.2, 0.3], 2, False),
        ([0.2, 0.3, 0.4], 0, False),
    ],
)
def test_training_converges_when_recent_validations_do_not_improve(errors, validation_count, expected):
    assert has_converged(errors, validation_count) is expected
