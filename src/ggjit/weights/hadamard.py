"""Weights into which a Hadamard rotation was folded before quantizing, as the `prism.hadamard.*` keys describe.

A folded matrix is W D H, where D has signs on its diagonal and H is a normalized Hadamard matrix for each block of
columns. Both are their own inverses, so its input goes through D and then H. A folded token table holds rows H D x.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np

from ggjit import ops
from ggjit.backends import Device
from ggjit.errors import UnsupportedError, quoted
from ggjit.ops import Tensor
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.weights.mapping import TABLE, Settings

PREFIX = "prism.hadamard."
MAX_BLOCK = 1 << 12  # its matrix is held whole
MAX_NAMES = 1 << 16


@dataclass(frozen=True, eq=False)
class Rotation:
    matrix: Tensor  # (block, block)
    signs: Tensor | None  # (columns,)
    heads: tuple[int, int] | None  # DeltaNet's value heads as (repeats, key heads), if they were folded by key head

    def __call__(self, x: Tensor) -> Tensor:
        if self.heads:
            x = ops.cont(x.reshape(x.shape[0], *self.heads, -1).permute(0, 2, 1, 3)).reshape(x.shape)
        return self._hadamard(x if self.signs is None else x * self.signs)

    def undo(self, x: Tensor) -> Tensor:
        return self._hadamard(x) if self.signs is None else self._hadamard(x) * self.signs

    def _hadamard(self, x: Tensor) -> Tensor:
        return mul_mat_as_stored(self.matrix, x.reshape(-1, self.matrix.shape[0])).reshape(x.shape)


class Rotations:
    """A file's folded weights. A block must `take` each one's rotation and apply it, or the load is refused."""

    def __init__(self, keys: Settings, settings: Settings, tied: bool) -> None:
        self._keys, self._settings, self._folded, self._taken = keys, settings, set[str](), set[str]()
        self._rotations: dict[tuple[Device, int, bool], Rotation] = {}
        self._matrices: dict[Device, Tensor] = {}
        if keys.get(f"{PREFIX}version") is None:
            return
        keys.choice(f"{PREFIX}transform", "normalized-sylvester-walsh-hadamard")
        keys.choice(f"{PREFIX}axis", "input-last-dimension")
        self._block = keys.count(f"{PREFIX}block_size", most=MAX_BLOCK)
        if self._block.bit_count() > 1:
            raise keys.invalid(f"{PREFIX}block_size", self._block, "a power of two")
        self._signs = (
            self._read_signs() if keys.choice(f"{PREFIX}sign_mode", "identity", "explicit") != "identity" else None
        )
        self._grouped = keys.flag(f"{PREFIX}gdn_v_grouped")
        matrices, tables = (keys.texts(f"{PREFIX}{kind}weight_names", MAX_NAMES) for kind in ("", "inverse_"))
        if not matrices or TABLE in matrices:
            raise keys.invalid(f"{PREFIX}weight_names", matrices, "the names of matrices other than the token table")
        if tables not in ([], [TABLE]):
            raise keys.invalid(f"{PREFIX}inverse_weight_names", tables, f"{TABLE} alone")
        # A folded table is also the output's folded matrix only in a file that says so in both ways.
        shared = tied and bool(tables)
        for key, wanted in (("version", 1 + shared), ("tied_output", shared)):
            if keys.get(PREFIX + key, False) != wanted:
                raise UnsupportedError(f"ggjit follows this model only if {PREFIX}{key} is {wanted}, and it is not")
        self._folded = {*matrices, *tables}

    def _read_signs(self) -> dict[int, list[int]]:
        widths, values = (self._keys.get(f"{PREFIX}sign_{key}") for key in ("widths", "values"))
        if not isinstance(widths, list) or not all(type(each) is int and each > 0 for each in widths):
            raise self._keys.invalid(f"{PREFIX}sign_widths", widths, "a list of sizes")
        if not isinstance(values, list) or len(values) != sum(widths) or any(each not in (1, -1) for each in values):
            raise self._keys.invalid(f"{PREFIX}sign_values", values, f"1 or -1 for each of {sum(widths)} columns")
        return {width: values[end - width : end] for width, end in zip(widths, np.cumsum(widths), strict=True)}

    def take(self, name: str, columns: int, device: Device, place: Callable[[Tensor], Tensor]) -> Rotation | None:
        """The rotation of the tensor `name`, if it is folded. Tensors that can share a rotated input get the same."""
        if name not in self._folded:
            return None
        self._taken.add(name)
        if columns % self._block:
            raise self._keys.invalid(f"{PREFIX}block_size", self._block, f"a divisor of {name}'s {columns} columns")
        if self._signs is not None and columns not in self._signs:
            raise self._keys.invalid(f"{PREFIX}sign_widths", list(self._signs), f"a list with {name}'s {columns}")
        if device not in self._matrices:
            matrix = np.full((1, 1), self._block**-0.5, np.float32)
            while len(matrix) < self._block:
                matrix = np.block([[matrix, matrix], [matrix, -matrix]])
            self._matrices[device] = place(ops.tensor(matrix))
        key = device, columns, (grouped := self._grouped and ".ssm_out." in name)
        if key not in self._rotations:
            signs = None if self._signs is None else place(ops.tensor(np.array(self._signs[columns], np.float32)))
            self._rotations[key] = Rotation(self._matrices[device], signs, self._heads() if grouped else None)
        return self._rotations[key]

    def _heads(self) -> tuple[int, int]:
        key_heads = self._settings.count("ssm.group_count")
        return self._settings.count("ssm.time_step_rank") // key_heads, key_heads

    def check_all_taken(self, skipped: Container[str]) -> None:
        if left := sorted(name for name in self._folded - self._taken if name not in skipped):
            raise UnsupportedError(
                f"{PREFIX}weight_names has {quoted(left[0])}, which is no matrix that ggjit can rotate"
            )
