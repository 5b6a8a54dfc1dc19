"""Checkpoints whose matrices are floats of 8 bits, times a scale for each block, row or matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ggjit import dtypes, lang
from ggjit.errors import DTypeError, FormatError, UnsupportedError
from ggjit.gguf import mxfp4
from ggjit.gguf.reader import mapped_tensor
from ggjit.kernels.core.operands import Operand
from ggjit.lang import F32, U32, Value
from ggjit.ops import Tensor
from ggjit.ops.core.define import index_map
from ggjit.weights.mapping import Settings
from ggjit.weights.safetensors import FLOAT_BYTES, StoredTensor

METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")  # as a quantization_config names them
# Scales for activations and a cache in 8 bits, which ggjit keeps wider.
UNUSED = ("*input_scale", "*input_scale_ub", "*activation_scale", "*.[qkv]_scale", "*.kv_scale", "*.prob_scale")
_TYPES = ("f8_e4m3", "f8_e5m2")
_EXPONENTS = ("f8_e8m0", "u8")  # scales that are powers of two

Blocks = frozenset[tuple[int, ...]]  # the (rows, columns) that share a scale, as a config declares them


def declared_blocks(section: Settings) -> Blocks:
    """Reads a quantization_config, and refuses one whose weights are anything but FP8."""

    def block(place: Settings, key: str) -> list[tuple[int, ...]]:
        value = place.get(key, [])
        if not isinstance(value, list) or len(value) not in (0, 2):
            raise place.invalid(key, value, "two sizes")
        return [tuple(Settings({key: each}, place.origin).count(key) for each in value)] if value else []

    section.choice("transform_config", {})
    if not str(algorithm := section.get("quant_algo", "FP8")).upper().startswith(("FP8", "MXFP8")):
        raise UnsupportedError(f"{section.origin} is of {algorithm!r:.40}, and ggjit reads only FP8; get a GGUF")
    blocks, groups = block(section, "weight_block_size"), section.section("config_groups")
    for name in groups.values:
        weights = groups.section(name).section("weights")
        if weights.values and (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            kind = f"{weights.get('type')!s:.20}{weights.get('num_bits')!s:.20}"
            raise UnsupportedError(f"{section.origin} has weights in {kind}, and ggjit reads only FP8; get a GGUF")
        blocks += block(weights, "block_structure")
    return frozenset(blocks)


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    scales: StoredTensor | None
    declared: Blocks
    dtype: str  # that it is decoded to

    def check(self, subject: str) -> None:
        if self.scales is None:
            raise FormatError(f"{subject} is stored as {self.info.type.upper()}, but has no scale beside it")
        if (kind := self.scales.info.type) not in (*FLOAT_BYTES, *_EXPONENTS):
            raise DTypeError(f"{subject} has scales of the type {kind.upper()!r:.40}, which ggjit does not read")
        if self._block() is None:
            blocks = f" in blocks of {' or '.join(map(str, sorted(self.declared)))}" if self.declared else ""
            raise FormatError(f"{subject} has shape {self.info.shape}, which {self._grid} scales do not cover{blocks}")

    def load(self) -> Tensor:
        assert self.scales
        block, wide, exponents = self._block() or (), self.info.type == "f8_e5m2", self.scales.info.type in _EXPONENTS
        codes = mapped_tensor(self.data, replace(self.info, type="i8") if wide else self.info)
        stored = replace(self.scales.info, shape=self._grid, type="i8" if exponents else self.scales.info.type)

        def element(at: Sequence[Value], codes: Operand, scales: Operand) -> Value:
            # E5M2 is the upper half of an f16, and E8M0 the exponent of an f32.
            code = lang.from_half((codes[at] & 0xFF).bitcast(U32) << 8) if wide else codes[at]
            scale = scales[*(index // size for index, size in zip(at, block, strict=True))]
            return code * (((scale & 0xFF) << 23).bitcast(F32) if exponents else scale.cast(F32))

        scales = mapped_tensor(self.scales.data, stored)
        return index_map("decode_fp8", element, codes.shape, dtypes.F32, codes, scales).astype(self.dtype)

    @property
    def _grid(self) -> tuple[int, ...]:
        """The number of scales along each axis. Those stored are for the first axes."""
        shape, axes = self.scales.info.shape if self.scales else (), len(self.info.shape)
        if len(shape) == axes + 2 and shape[-3] == shape[-1] == 1:  # as ModelOpt stores those of blocks
            return (*shape[:-3], shape[-2])
        return shape + (1,) * (axes - len(shape))

    def _block(self) -> tuple[int, ...] | None:
        """The size along each axis of what shares a scale. Only a config can tell of a shorter last block."""
        shape, grid = self.info.shape, self._grid
        if len(grid) != len(shape) or 0 in grid:
            return None
        axes = list(zip(shape, grid, strict=True))
        even = tuple(max(size // count, 1) for size, count in axes)
        for block in ((*even[:-2], *each) for each in sorted(self.declared) if len(shape) > 1):
            if all(-(-size // step) == count for (size, count), step in zip(axes, block, strict=True)):
                return block
        fits = all(count in (1, size) if self.declared else size % count == 0 for size, count in axes)
        return even if fits else None


@dataclass(frozen=True)
class PackedTensor(StoredTensor):
    """DeepSeek-V4's experts: MXFP4, as bytes of two codes beside a power of two for each block. `info` counts codes."""

    exponents: StoredTensor

    def check(self, subject: str) -> None:
        scales = self.exponents.info
        if scales.type not in _EXPONENTS or scales.shape != mxfp4.stored_shapes(self.info.shape)[1]:
            raise FormatError(f"{subject} is stored as bytes, but its scales are not those of MXFP4")

    def load(self) -> Tensor:
        codes = mapped_tensor(self.data, replace(self.info, type="i8", shape=mxfp4.stored_shapes(self.info.shape)[0]))
        return mxfp4.joined(codes, mapped_tensor(self.exponents.data, replace(self.exponents.info, type="i8")))


def with_scales(stored: Mapping[str, StoredTensor], config: Settings, dtype: str) -> dict[str, StoredTensor]:
    """Joins each FP8 tensor with its scales, so that it reads as one tensor of `dtype`."""
    joined, names = dict(stored), [name for name, each in stored.items() if each.info.type in _TYPES]
    declared = declared_blocks(config.section("quantization_config")) if names else frozenset()
    for name in names:
        choices = (f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale")
        scales = next((joined.pop(each) for each in choices if each in joined), None)
        joined[name] = ScaledTensor(stored[name].data, stored[name].info, scales, declared, dtype)
    for name, each in stored.items():
        scales_name, shape = f"{name.removesuffix('.weight')}.scale", each.info.shape
        if each.info.type in ("i8", "u8") and len(shape) == 2 and scales_name in joined:
            codes = replace(each.info, shape=(shape[0], 2 * shape[1]))
            joined[name] = PackedTensor(each.data, codes, joined.pop(scales_name))
    return joined
