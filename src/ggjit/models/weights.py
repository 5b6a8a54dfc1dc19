"""A model file's tensors, checked against the shapes that its settings imply and made ready on a device."""

from collections.abc import Iterator, Sequence

from ggjit.backends import Device
from ggjit.errors import FormatError, ShapeError, UnsupportedError
from ggjit.models.checkpoint import ModelFile
from ggjit.models.mapping import MAX_LAYERS, Config
from ggjit.ops import Tensor
from ggjit.ops.creation import keep
from ggjit.ops.products import pack
from ggjit.progress import track


class Weights:
    def __init__(self, file: ModelFile, device: Device, repack: bool) -> None:
        self.device, self.repack, self._tensors = device, repack, file.tensors
        self._unused = set(file.tensors)
        prefix = f"{file.metadata['general.architecture']}."
        own = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
        self.settings = Config(own, f"the model's {prefix}* metadata")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def layer_names(self) -> Iterator[str]:
        layers = self.settings.count("block_count", most=MAX_LAYERS)
        return track([f"blk.{number}" for number in range(layers)], "Loading")

    def find(self, name: str, *shape: int | None) -> Tensor:
        """The tensor as the file has it. A size of None may be anything but 0."""
        if name not in self._tensors:
            raise FormatError(f"the model lacks the tensor {name!r}")
        tensor = self._tensors[name]
        if tensor.ndim != len(shape) or any(n != (m or n or 1) for n, m in zip(tensor.shape, shape, strict=True)):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise ShapeError(f"the tensor {name!r} has shape {tensor.shape}, but the model's settings imply ({wanted})")
        self._unused.discard(name)
        return tensor

    def place(self, tensor: Tensor) -> Tensor:
        """On the device. The CPU goes on reading a mapped file."""
        return tensor.to(self.device)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """The rows of tensors of one type as a single tensor, in the device's best memory and layout."""
        return keep(pack([self.place(tensor) for tensor in tensors])) if self.repack else self.place(*tensors)

    def check_all_used(self) -> None:
        if self._unused:
            raise UnsupportedError(
                f"the model has {len(self._unused)} tensors that ggjit would not use, such as {min(self._unused)!r}, "
                "so its answers would be wrong"
            )
