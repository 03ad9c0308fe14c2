"""The cache's model-based test, for the kinds that take long to compile."""

import pytest

from tests.cache.test_any_sequence import check_random_sequence

KINDS = {
    "paged": {"pages": 10, "page_size": 2},
    "rolling": {"window": 3, "keep": 1},
    "evicting": {"evicts": True},
}


@pytest.mark.parametrize("name", KINDS)
def test_every_output_is_near_the_full_pass_or_the_example_has_overflowed(name):
    check_random_sequence(dtype="int8", **KINDS[name])
