"""A model file's tensors, checked against the shapes that its settings imply and made ready on a device."""

from collections.abc import Iterator, Sequence

from ggjit.backends import Device
from ggjit.dtypes import DType
from ggjit.errors import DTypeError, FormatError, ShapeError, UnsupportedError
from ggjit.graph.repeats import Plans
from ggjit.models.adapters import OUTPUT, Changes
from ggjit.models.cache import State
from ggjit.models.checkpoint import ModelFile
from ggjit.models.mapping import MAX_LAYERS, Config
from ggjit.ops import Tensor, from_bytes
from ggjit.ops.creation import keep
from ggjit.ops.stacking import keep_packed
from ggjit.progress import track

INTEGER_TYPES = ("i8", "i16", "i32", "i64")


def layer_count(file: ModelFile) -> int:
    return _settings(file).count("block_count", most=MAX_LAYERS)


def _settings(file: ModelFile) -> Config:
    prefix = f"{file.metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    return Config({key: _for_all_layers(value) for key, value in own.items()}, f"the model's {prefix}* metadata")


def _for_all_layers(value: object) -> object:
    """A file may give a setting once for each layer, even if they all agree."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


class Weights:
    def __init__(self, file: ModelFile, device: Device, repack: bool, context: int | None, cache_type: DType) -> None:
        self.device, self.repack, self._tensors, self.cache_type = device, repack, file.tensors, cache_type
        self.states: list[State] = []
        self._required: tuple[str, ...] = ()
        self._unused, self._plans = set(file.tensors), Plans()
        self.settings, self._layers = _settings(file), layer_count(file)
        self.trained_context = self.settings.count("context_length")
        self.context = context or self.trained_context
        self.changes = Changes(file.adapters, file.metadata["general.architecture"], tied=OUTPUT not in file.tensors)

    def declare(self, state: State) -> State:
        """Gives a layer's state a place in the cache."""
        self.states.append(state)
        return state

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name.endswith(self._required)

    def require(self, *endings: str) -> None:
        """Makes tensors that blocks take as optional, such as biases, ones whose absence is an error."""
        self._required += endings

    def layer_names(self) -> Iterator[str]:
        """Layers that only predict further tokens come last, and are passed over."""
        extra = self.settings.count("nextn_predict_layers", 0, least=0, most=self._layers - 1)
        self.pass_over(*(f"blk.{number}." for number in range(self._layers - extra, self._layers)))
        return track([f"blk.{number}" for number in range(self._layers - extra)], "Loading", after=0.5)

    def pass_over(self, *prefixes: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def find(self, name: str, *shape: int | None) -> Tensor:
        """The tensor as the file has it. A size of None may be anything but 0."""
        if name not in self._tensors:
            raise FormatError(f"the model lacks the tensor {name!r}")
        tensor = self._tensors[name]
        if tensor.ndim != len(shape) or any(n != (m or n or 1) for n, m in zip(tensor.shape, shape, strict=True)):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise ShapeError(f"the tensor {name!r} has shape {tensor.shape}, but the model's settings imply ({wanted})")
        if tensor.dtype.name in INTEGER_TYPES:
            raise DTypeError(f"the tensor {name!r} holds integers ({tensor.dtype.name}), which are not weights")
        self._unused.discard(name)
        return tensor

    def axes(self, name: str) -> int:
        """Of a tensor that files shape in more than one way; 0 if it is absent."""
        return self._tensors[name].ndim if name in self._tensors else 0

    def place(self, tensor: Tensor) -> Tensor:
        """On the device. The CPU goes on reading a mapped file."""
        return self._computed(tensor).to(self.device)

    def _computed(self, tensor: Tensor) -> Tensor:
        """Converted now if it is to be, so that the pages that it comes from can go."""
        return keep(tensor, self.device.name == tensor.device, self._plans) if tensor._ref.node.op else tensor

    def copy(self, vector: Tensor) -> Tensor:
        """A small tensor on the device, independent of the file. `stack` would plan a program for it."""
        return from_bytes(keep(vector, False, self._plans).tobytes(), vector.dtype, vector.shape, self.device)

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor by its name: a norm's weight, a bias, a scale."""
        return self.copy(self.changes.norm(name, self.find(name, *shape)))

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """The rows of tensors of one type as a single tensor, in the device's best memory and layout."""
        if not self.repack:
            return self.place(*tensors)
        here = [tensor if tensor.device == self.device.name else self.place(tensor) for tensor in tensors]
        return keep_packed(here, self._plans)

    def check_all_used(self) -> None:
        self.changes.check_all_taken(self._tensors)
        if self._unused:
            raise UnsupportedError(
                f"the model has {len(self._unused)} tensors that ggjit would not use, such as {min(self._unused)!r}, "
                "so its answers would be wrong"
            )
