import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest


@pytest.fixture(scope="session")
def apart():
    """Calls a function in another process, so that a compiler's abort fails only one test."""
    pools = []

    def call(fn, *args, **keywords):
        if not pools:
            pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        try:
            return pools[0].submit(fn, *args, **keywords).result()
        except BrokenProcessPool:
            pools.clear()
            raise

    yield call
    for pool in pools:
        pool.shutdown()
