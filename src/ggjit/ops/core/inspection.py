"""`gg.Program`: a look at the kernels that a computation becomes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ggjit import graph
from ggjit.errors import ArgumentError, FileError, quoted
from ggjit.graph import printing
from ggjit.graph.evaluate import GRAPH_LOCK
from ggjit.ops.core.checks import check_tensors
from ggjit.ops.core.tensor import Tensor


class Program:
    """The kernels that reading some tensors would run, compiled but not run. `print` shows what is fused into each.

    For a compiled function, `function.program(*arguments)` gives the one that a call would run.
    """

    def __init__(self, *tensors: Tensor) -> None:
        check_tensors("Program", *tensors)
        nodes = list(dict.fromkeys(x._ref.node for x in tensors))
        if any(node.traced for node in nodes):
            raise ArgumentError("a function that is being traced has no program yet; use function.program(*arguments)")
        with GRAPH_LOCK:
            lazy = [node for node in nodes if node.op is not None]
            self._parts = graph.plan([], lazy).programs if lazy else []

    @classmethod
    def _of(cls, parts: Sequence[graph.Program]) -> Program:
        program = cls()
        program._parts = list(parts)
        return program

    @property
    def kernels(self) -> list[str]:
        """The name of each kernel that is launched, in order."""
        return [launch.kernel.name for part in self._parts for launch in part.launches]

    def source(self) -> str:
        """The generated code of each distinct kernel: LLVM IR, CUDA C, WGSL or OpenCL C."""
        kernels = [
            (part.device, kernel) for part in self._parts for launch in part.launches for kernel, _ in launch.forms
        ]
        return "\n\n".join(dict.fromkeys(device.source(kernel) for device, kernel in kernels))

    def to_dot(self) -> str:
        """The graph of kernels, in Graphviz's DOT."""
        return printing.as_dot(self._parts)

    def write_dot(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).expanduser().write_text(self.to_dot(), "utf-8")
        except OSError as error:
            raise FileError(f"cannot write {quoted(path)}: {error.strerror}") from None
        except (TypeError, ValueError):
            raise ArgumentError(f"{quoted(path)} is not a path") from None

    def __str__(self) -> str:
        return printing.as_text(self._parts)

    def __repr__(self) -> str:
        return f"<Program of {len(self.kernels)} kernels>"
