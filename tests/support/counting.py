"""A device that counts what runs on it."""

import ggjit as gg
from ggjit.backends import get_device
from ggjit.conformance import Guarded


class Counting(Guarded):
    """The CPU as a device of its own. Its `tensor` makes tensors there."""

    def __init__(self):
        super().__init__(get_device("cpu"))
        self.recorded, self.copies, self.arena_bytes = [], 0, self.inner.arena_bytes

    def record(self, launches):
        self.recorded += launches
        return super().record(launches)

    def copy(self, target, source, nbytes):
        self.copies += 1
        super().copy(target, source, nbytes)

    def tensor(self, array, dtype="f32"):
        return gg.tensor(array, dtype, self)
