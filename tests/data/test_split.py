import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anchorcomp.data.split import assign_splits


def create_keys(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 2**64, count, np.uint64), np.full(count, 100), rng.random(count)


def test_a_tenth_is_held_out_and_adding_photos_changes_no_split():
    hashes, pixel_counts, split_values = create_keys(4000)
    held_out, copies = assign_splits(hashes, pixel_counts, split_values)
    assert 0.085 < held_out.mean() < 0.115 and not copies.any()
    assert np.array_equal(
        assign_splits(hashes[:500], pixel_counts[:500], split_values[:500])[0], held_out[:500]
    )


@given(st.sets(st.integers(0, 63), max_size=8))
def test_a_smaller_copy_follows_its_original_if_at_most_six_bits_differ(bits):
    hashes, pixel_counts, split_values = create_keys(30)
    hashes[1], pixel_counts[1], split_values[:2] = (
        hashes[0] ^ np.uint64(sum(1 << bit for bit in bits)),
        50,
        (0.05, 0.9),
    )
    held_out, copies = assign_splits(hashes, pixel_counts, split_values)
    assert held_out[0] and not copies[0]
    assert held_out[1] == copies[1] == (len(bits) <= 6)


def test_the_training_split_is_never_empty():
    hashes, pixel_counts, _ = create_keys(2)
    assert not assign_splits(hashes, pixel_counts, np.array([0.01, 0.02]))[0].any()
