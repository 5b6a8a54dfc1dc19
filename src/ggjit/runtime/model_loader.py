"""A model file's tensors, checked against the shapes that its settings imply and made ready on a device."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ggjit.backends import Device, get_device
from ggjit.dtypes import DType
from ggjit.errors import DTypeError, FormatError, ShapeError, UnsupportedError
from ggjit.graph.plan_cache import PlanCache
from ggjit.ops import Tensor, from_bytes
from ggjit.ops.core.creation import keep
from ggjit.ops.matmul import pack
from ggjit.ops.stacking import keep_packed
from ggjit.runtime.kv_cache import FIRST_SIZES, State
from ggjit.runtime.layer_split import Split
from ggjit.system.progress import track
from ggjit.weights.checkpoint import HAS_OUTPUT, INTEGER_TYPES, ModelFile
from ggjit.weights.embedding_input import EmbeddingInput
from ggjit.weights.hadamard import Rotation, Rotations
from ggjit.weights.lora import OUTPUT, Changes
from ggjit.weights.mapping import LONGROPE, MAX_LAYERS, Config
from ggjit.weights.pooling import Pooling
from ggjit.weights.unread import NAMESPACES, SYNONYMS, refuse_head, refuse_unread

# A matrix with one very short side is small in a file, but a pass keeps its long side for each of hundreds of tokens.
MAX_SIDE = 1 << 18
MAX_ROWS = 1 << 22  # of a table of tokens or positions
# An empty cache may take this many bytes, and this many times the weights'. In published models it is less than they.
FIRST_CACHE_BYTES, FIRST_CACHE_RATIO = 1 << 27, 4
_TABLES = ("token_embd.weight", "position_embd.weight", OUTPUT)


def layer_count(file: ModelFile) -> int:
    """Of those that run. Layers that only predict further tokens come last, and are passed over."""
    settings = model_settings(file.metadata)
    stored = settings.count("block_count", most=MAX_LAYERS)
    return stored - settings.count("nextn_predict_layers", 0, least=0, most=stored - 1)


def trained_context(file: ModelFile) -> int:
    return model_settings(file.metadata).count("context_length")


def model_settings(metadata: Mapping[str, Any]) -> Config:
    """The keys in the architecture's namespace, less its prefix."""
    prefix = f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for synonym, key in SYNONYMS.items():
        if synonym in own and own.setdefault(key, own[synonym]) == own[synonym]:
            del own[synonym]
    own = {key: value if key.startswith("embed.") else _for_all_layers(key, value) for key, value in own.items()}
    return Config(own, f"the model's {prefix}* metadata")


def require_output(metadata: Mapping[str, Any]) -> None:
    """GGUF takes a missing output matrix for a tied one, so a checkpoint that has neither says so with this key."""
    if not metadata.get(f"{metadata['general.architecture']}.{HAS_OUTPUT}", True):
        raise UnsupportedError(
            "this model was saved without its output matrix (lm_head.weight), and its embeddings are not tied: "
            "it gives embeddings and hidden states, not logits or text"
        )


def find_tensor(tensors: Mapping[str, Tensor], name: str, *shape: int | None) -> Tensor:
    """The tensor as the file has it. A size of None may be anything but 0."""
    if name not in tensors:
        raise FormatError(f"the model lacks the tensor {name!r}; download or convert it again")
    tensor = tensors[name]
    if tensor.ndim != len(shape) or any(n != (m or n or 1) for n, m in zip(tensor.shape, shape, strict=True)):
        wanted = ", ".join(str(size or "any") for size in shape)
        raise ShapeError(f"the tensor {name!r} has shape {tensor.shape}, but the model's settings imply ({wanted})")
    if tensor.dtype.name in INTEGER_TYPES:
        raise DTypeError(f"the tensor {name!r} holds integers ({tensor.dtype.name}), which are not weights")
    for axis, size in enumerate(tensor.shape):
        if size > (most := MAX_ROWS if axis == 0 and name in _TABLES else MAX_SIDE):
            raise UnsupportedError(f"the tensor {name!r} has an axis of {size:,}, and the limit is {most:,}")
    return tensor


def _for_all_layers(key: str, value: object) -> object:
    """A file may give a setting once for each layer, even if they all agree."""
    if not isinstance(value, list) or not value or value.count(value[0]) < len(value):
        return value
    # In a list these are flags, whatever their type. Alone, an integer would be a period.
    return bool(value[0]) if key.endswith("_pattern") and value[0] in (0, 1) else value[0]


def original_context(settings: Config) -> int:
    """The length that the model was trained on before its RoPE was scaled."""
    return settings.count("rope.scaling.original_context_length", settings.count("context_length"))


class Weights:
    """What is loaded goes to the first layer's device, except within `layer_names` and `on`.

    A part that another process holds is checked like any other, but its tensors stay lazy and take no memory.
    """

    def __init__(self, file: ModelFile, split: Split, repack: bool, context: int | None, cache_type: DType) -> None:
        self.split, self.repack, self._tensors, self.cache_type = split, repack, file.tensors, cache_type
        self._home, self._experts_home = split.layers[0], split.experts(0)
        self.states: dict[State, Device] = {}
        self.declared: list[State] = []  # other processes' too
        self._required: tuple[str, ...] = ()
        self._found_bytes = 0
        self._unused, self._passed_over, self._plans = set(file.tensors), set[str](), PlanCache()
        self._architecture, self.settings = file.metadata["general.architecture"], model_settings(file.metadata)
        refuse_head(self.settings, self._tensors)
        others = {key: value for key, value in file.metadata.items() if key.startswith(NAMESPACES)}
        self._other_keys = Config(others, "the model's metadata")
        self._rotations = Rotations(self._other_keys, self.settings, tied=OUTPUT not in file.tensors)
        self.trained_context = self.settings.count("context_length")
        self.context = context or self.trained_context
        self.changes = Changes(file.adapters, self._architecture, tied=OUTPUT not in file.tensors)

    @property
    def device(self) -> Device:
        return self._home or get_device()

    @contextmanager
    def on(self, device: Device | None) -> Iterator[None]:
        before, self._home = self._home, device
        try:
            yield
        finally:
            self._home = before

    def at_output(self) -> AbstractContextManager[None]:
        return self.on(self.split.layers[-1])

    def at_experts(self) -> AbstractContextManager[None]:
        """Those of the layer that is being loaded."""
        return self.on(self._experts_home)

    def declare(self, state: State) -> State:
        """Gives a layer's state a place in the cache."""
        self.declared.append(state)
        if self._home:
            self.states[state] = self._home
        return state

    @property
    def short_context(self) -> int:
        """The most tokens for which LongRoPE's short factors serve, or 0 if every sequence is rotated alike."""
        if not any(name in self for name in LONGROPE):
            return 0
        original = original_context(self.settings)
        return original if original < self.context else 0

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name.endswith(self._required)

    def require(self, *endings: str) -> None:
        """Makes tensors that blocks take as optional, such as biases, ones whose absence is an error."""
        self._required += endings

    def layer_names(self) -> Iterator[str]:
        """What is loaded before the next name is taken goes to this layer's device."""
        count = len(self.split.layers)
        self.pass_over(*(f"blk.{number}." for number in range(count, self.settings.count("block_count"))))
        for number in track(range(count), "Loading", after=0.5) if self.split.devices else range(count):
            self._experts_home = self.split.experts(number)
            with self.on(self.split.layers[number]):
                yield f"blk.{number}"

    def pass_over(self, *prefixes: str) -> None:
        self._passed_over |= {name for name in self._unused if name.startswith(prefixes)}

    def find(self, name: str, *shape: int | None) -> Tensor:
        tensor = find_tensor(self._tensors, name, *shape)
        self._found_bytes += tensor.dtype.nbytes(tensor.size) * (name in self._unused)
        self._unused.discard(name)
        return tensor

    def rotation(self, name: str, columns: int) -> Rotation | None:
        """What the input of the matrix `name` must go through first, if anything."""
        return self._rotations.take(f"{name}.weight", columns, self.device, self.copy)

    def axes(self, name: str) -> int:
        """Of a tensor that files shape in more than one way; 0 if it is absent."""
        return self._tensors[name].ndim if name in self._tensors else 0

    def place(self, tensor: Tensor) -> Tensor:
        """On the device. The CPU goes on reading a mapped file."""
        return self._computed(tensor).to(self._home) if self._home else tensor

    def _computed(self, tensor: Tensor) -> Tensor:
        """Converted now if it is to be, so that the pages that it comes from can go."""
        node = tensor._ref.node
        return keep(tensor, node.device is self.device, self._plans) if node.op else tensor

    def copy(self, vector: Tensor) -> Tensor:
        """A small tensor on the device, independent of the file. `stack` would plan a program for it."""
        if not self.split.devices:
            return vector
        return from_bytes(keep(vector, False, self._plans).tobytes(), vector.dtype, vector.shape, self.device)

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor by its name: a norm's weight, a bias, a scale."""
        return self.copy(self.changes.norm(name, self.find(name, *shape)))

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """The rows of tensors of one type as a single tensor, in the device's best memory and layout."""
        if not self.repack:
            return self.place(*tensors)
        if not self._home:
            return pack(tensors)
        here = [tensor if tensor._ref.node.device is self.device else self.place(tensor) for tensor in tensors]
        return keep_packed(here, self._plans)

    def check_all_used(self) -> None:
        self.changes.check_all_taken(self._tensors)
        self._rotations.check_all_taken(self._passed_over)
        # These are used outside the network, and are checked here with the rest.
        Pooling.load(self.settings, self._tensors, self.find)
        EmbeddingInput.read(self.settings)
        self.settings.read.update((HAS_OUTPUT, "nextn_predict_layers"))
        unused = self._unused - self._passed_over
        refuse_unread(self._architecture, self.settings, self._other_keys, self._tensors, unused)

    def check_cache(self) -> None:
        """A small file must not take a great deal of memory before it has read a token."""
        first = sum(FIRST_SIZES[state.pool] * state.nbytes for state in self.declared)
        if first > (most := FIRST_CACHE_BYTES + FIRST_CACHE_RATIO * self._found_bytes):
            raise UnsupportedError(
                f"this model's cache would take {first:,} bytes when empty, "
                f"and the limit beside {self._found_bytes:,} bytes of weights is {most:,}"
            )
