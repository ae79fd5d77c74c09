"""A sketch, the short summary of a file listing, names the files in which two listings differ."""

import random

from hypothesis import given
from hypothesis import strategies as st

from llenvs_ray.core.listing_summary import differing_paths, summarize_listing


@given(st.integers(0, 3000), st.integers(1, 8), st.integers())
def test_a_sketch_names_files_that_differ_and_no_others(shared, changed, seed):
    rng = random.Random(seed)
    listing = {f"./same/{number}": "empty" for number in range(shared)}
    ours, theirs = ({f"./\udcff{number}": str(rng.random()) for number in range(changed)} for _ in range(2))
    named = differing_paths(listing | ours, summarize_listing(listing | theirs))
    assert set(named) <= ours.keys() and named
