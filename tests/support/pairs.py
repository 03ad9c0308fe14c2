"""A few cases in place of a product of options that is too large to run."""

import itertools

import pytest


def every_pair(where=lambda **case: True, **options):
    """Cases, as dicts, in which each value of an option meets each value of every other.

    `where(**case)` says which cases are possible. The result is the same in every process.
    """
    pairs_of = {}
    for indices in itertools.product(*(range(len(values)) for values in options.values())):
        if where(**_case(options, indices)):
            pairs_of[indices] = set(itertools.combinations(enumerate(indices), 2))
    missing, cases = set().union(*pairs_of.values()), []
    if not missing:
        raise ValueError("every_pair needs two options or more, and a case that `where` allows")
    while missing:
        best = max(pairs_of, key=lambda indices: len(pairs_of[indices] & missing))
        missing -= pairs_of[best]
        cases.append(_case(options, best))
    return cases


def pairwise(where=lambda **case: True, *, indirect=(), **options):
    """Like one `pytest.mark.parametrize` for each option, but with only `every_pair`'s cases."""
    cases = [tuple(case.values()) for case in every_pair(where, **options)]
    return pytest.mark.parametrize(tuple(options), cases, indirect=list(indirect))


def _case(options, indices):
    return {name: list(options[name])[i] for name, i in zip(options, indices, strict=True)}
