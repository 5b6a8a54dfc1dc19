"""Running a kernel that a test writes in the kernel language."""

import numpy as np

from ggjit import lang
from ggjit.backends import Launch, get_device
from ggjit.kernels.core.grid import row_slices
from ggjit.lang.fold import evaluate


def run(device, body, result, *inputs, scalars=()):
    """Argument 0 is a buffer like the array `result`, which is returned; the inputs follow."""
    device = get_device(device)
    kernel = lang.build("test", device.caps, body)
    buffers = [device.upload(np.ascontiguousarray(array).view(np.uint8).ravel()) for array in (result, *inputs)]
    launch = Launch(kernel, tuple((buffer, 0) for buffer in buffers), tuple(range(len(scalars))), len(scalars))
    device.record([launch]).run([], np.array([*scalars, evaluate(kernel.tasks, scalars)], np.int64))
    return device.read(buffers[0], result.nbytes).view(result.dtype).reshape(result.shape)


def apply(device, function, gives, *arrays):
    """`function` of the elements of 32-bit arrays, as an array of type `gives`."""
    types = [{"f": lang.F32, "u": lang.U32, "i": lang.I32}[array.dtype.kind] for array in arrays]

    def body():
        def element(at):
            return function(*(lang.argument(n).load(type, at * 4) for n, type in enumerate(types, 1)))

        with row_slices([len(arrays[0])]) as mine:
            mine.each(element, lambda at, value: lang.argument(0, constant=False).store(at * 4, value))

    return run(device, body, np.zeros(len(arrays[0]), gives), *arrays)
