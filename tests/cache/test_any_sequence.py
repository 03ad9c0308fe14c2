"""Every method on every kind of cache, in random sequences, beside the model in model.py."""

import itertools

import numpy as np
import pytest

from tests.cache.model import BATCH, Model

SLOTS = {
    "in-order": {"capacity": 11},
    "evicted": {"capacity": 11, "evicts": True},
    "rolling": {"capacity": 8, "window": 2, "keep": 1},
    "rolling-evicted": {"capacity": 7, "window": 2, "keep": 2, "evicts": True},
}
STORAGE = {"contiguous": {}, "paged": {"pages": 9, "page_size": 2}}
CODECS = {"float": {}, "int8": {"dtype": "int8"}}
STACKS = {"single": {}, "stacked": {"layers": 2}}
KINDS = {
    "-".join(names): SLOTS[names[0]] | STORAGE[names[1]] | CODECS[names[2]] | STACKS[names[3]]
    for names in itertools.product(SLOTS, STORAGE, CODECS, STACKS)
}
QUICK = "in-order-contiguous-float-single", "rolling-evicted-paged-float-stacked"

STEPS = "decode", "decode_one", "decode_what_fits", "decode_packed", "append"
OTHERS = "decode_without_storing", "read", "rewind", "rewind_to_path", "reorder", "reset", "reset"


def source_for(model, number):
    """Two examples to insert, which may share pages. Each kind of cache gets two other kinds."""
    layers = KINDS[list(KINDS)[number]].get("layers")
    kinds = [x for x in KINDS.values() if x.get("layers") == layers]
    kinds = [x for x in kinds if model.evicts or not x.get("evicts")]
    other = Model(model.rng, BATCH, **kinds[(number * 3 + model.rng.integers(2) * 2) % len(kinds)])
    for _ in range(model.rng.integers(1, 4)):
        other.append()
    if other.evicts:
        other.select()
    order = model.rng.integers(0, 2, 2)
    other.apply("reorder", order)
    other.examples = [other.examples[i] for i in order]
    return other


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in KINDS]
)
def test_every_output_equals_the_full_pass_or_the_example_has_overflowed(name):
    number = list(KINDS).index(name)
    model = Model(np.random.default_rng(number), BATCH, **KINDS[name])
    operations = [*STEPS, *OTHERS, "insert", "resize", *["select"] * model.evicts]
    for operation in model.rng.choice(operations, 250):
        before = model.cache
        arguments = [source_for(model, number)] if operation == "insert" else []
        getattr(model, operation)(*arguments)
        model.check(before, operation)
    assert model.counts["rows"] > 100
    assert model.counts["overflowed"] > 5
    assert not model.pages or model.counts["shared"] > 10
