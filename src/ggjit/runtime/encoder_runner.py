"""Runs an audio encoder, and writes its keys and values into the pages that cross-attention reads.

Each stage is a program of its own. A large encoder takes many seconds, and Ctrl-C and other threads get their turns
between stages. The programs share their kernels and their temporaries.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Buffer, Device
from ggjit.graph import Node, Shape, placeholder, trace_program
from ggjit.graph.program import Executable
from ggjit.ops import Tensor, tensor
from ggjit.ops.copies import writable
from ggjit.ops.core.tensor import of_node
from ggjit.ops.paged_attention import Paging, cache_write
from ggjit.runtime.block_manager import BlockManager
from ggjit.runtime.kv_cache import CacheSpec, SequenceState
from ggjit.runtime.model_runner import POOL_SIZES, ModelRunner
from ggjit.runtime.network import AudioEncoder


@dataclass(eq=False)
class Clip:
    """One input of the encoder, and how far it has come. If the cache is emptied, it starts again."""

    features: NDArray[np.float32]
    sequence: SequenceState = field(default_factory=SequenceState)  # which holds its pages
    stage: int = 0
    states: Buffer | None = None  # the last stage's result


class EncoderRunner:
    """It is not thread-safe. A stage is traced at its first use."""

    def __init__(self, encoder: AudioEncoder, device: Device, runner: ModelRunner, cache: BlockManager) -> None:
        self.encoder, self._device, self._runner, self._cache = encoder, device, runner, cache
        self._programs: dict[int | CacheSpec, Executable] = {}
        self._shape: Shape = encoder.features  # of the result of the last stage that has been traced
        self._arenas = defaultdict[Device, list[Buffer]](list)

    def advance(self, clip: Clip) -> bool:
        """Runs the clip's next stage. False if it has none, so that the decoder may read it."""
        frames, stages = self.encoder.frames, len(self.encoder.stages)
        if not clip.sequence.tokens:
            self._cache.reserve(clip.sequence, frames, headroom=False)
            clip.stage, clip.states = 0, self._device.upload(clip.features.reshape(-1).view(np.uint8))
            clip.sequence.advance([0] * frames)
        if clip.states is None:
            return False
        if clip.stage < stages:
            (clip.states,) = self._stage(clip.stage).run([clip.states], {}, self._runner.threads)
        else:
            self._write(clip.stage - stages, clip.states, clip.sequence.pages)
        clip.stage += 1
        if clip.stage == stages + len(self.encoder.keys_and_values):
            clip.states = None
        return True

    def _stage(self, number: int) -> Executable:
        if number not in self._programs:
            x = placeholder(Node(self._device, dtypes.F32, self._shape))
            y = writable("the encoder's states", self.encoder.stages[number](of_node(x)))
            program = trace_program([x], [y._ref.node], [], shared=self._arenas[self._device])
            vars(self).update(_programs={**self._programs, number: program}, _shape=y.shape)
        return self._programs[number]

    def _write(self, layer: int, states: Buffer, pages: list[int]) -> None:
        memory = self._runner.memory
        state, device = list(memory.states.items())[layer]  # as stored, which changes if the cache is widened
        if state not in self._programs:
            self._programs[state] = self._trace_write(state, device, list(self.encoder.keys_and_values.values())[layer])
        table = device.upload(np.array(pages, np.int32).view(np.uint8))
        sizes = {POOL_SIZES["pages"].symbols[0]: memory.sizes["pages"]}
        self._programs[state].run([states, table, memory.buffers[layer]], sizes, self._runner.threads)

    def _trace_write(self, state: CacheSpec, device: Device, project: Callable[[Tensor], list[Tensor]]) -> Executable:
        x = placeholder(Node(self._device, dtypes.F32, self._shape))
        table = placeholder(Node(device, dtypes.I32, (1, self.encoder.pages)))
        cache = placeholder(Node(device, state.dtype, (POOL_SIZES["pages"], *state.shape)))
        positions = np.arange(self.encoder.frames)
        where = Paging(tensor(positions, dtypes.I32, device), tensor(positions * 0, dtypes.I32, device), of_node(table))
        k, v = project(of_node(x).to(device))
        written = cache_write(of_node(cache), k, v, where)
        return trace_program([x, table, cache], [written._ref.node], [cache], shared=self._arenas[device])
