"""The grid's axes of size 1, taken off wherever XLA has to fix an array's layout.

XLA may order such axes as it likes. At a loop, a foreign call or a partitioning rule it then
copies the whole array, a cache too, only to put them back in order. So arrays cross those borders
as `Squeezed`, and are restored on the other side, which costs nothing.
"""

from jax import Array


class Squeezed:
    def __init__(self, x: Array) -> None:
        self.shape, self.data = x.shape, x.squeeze()

    def restore(self) -> Array:
        return self.data.reshape(self.shape)


def restore(x: Array | Squeezed) -> Array:
    return x.restore() if isinstance(x, Squeezed) else x
