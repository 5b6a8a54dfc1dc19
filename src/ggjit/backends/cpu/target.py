"""`Target`: a CPU's instruction set, the capabilities that follow from it, and compiling for it with LLVM."""

from __future__ import annotations

import hashlib
import threading
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import llvmlite
from llvmlite import binding

from ggjit.errors import DeviceError
from ggjit.lang import Capabilities
from ggjit.lang.ir import Op
from ggjit.system import machine, process
from ggjit.system.kernel_cache import cached

ARM = ("aarch64", "arm64")

# LLVM aborts when an allocation fails, so it is entered only with this much to spare.
COMPILING_BYTES, BYTES_PER_CHARACTER = 32 << 20, 64  # a kernel with 1.3 MB of IR took 18 for each character
LOADING_BYTES = 8 << 20

SHALLOW_CHARACTERS = 100_000  # LLVM can compile IR up to this length on any main thread's stack


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str] = frozenset()  # what `cpu` would imply, but a hypervisor or the system has switched off

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(ARM)

    @cached_property
    def lanes(self) -> int:
        # AVX-512 parts without VNNI slow their clocks for wide vectors, and gain nothing from them here.
        return 16 if "avx512vnni" in self.features else 8 if "avx2" in self.features else 4

    @cached_property
    def dot(self) -> str | None:
        """The best family of int8 instructions."""
        if self.is_arm:
            return "dotprod" if "dotprod" in self.features else "neon"
        return next((name for name in ("avx512vnni", "avxvnni", "avx2", "ssse3") if name in self.features), None)

    @cached_property
    def caps(self) -> Capabilities:
        features = {"f64", "i64", Op.PREFETCH.value}
        if self.dot:
            features |= {Op.DOT.value, "dot_u8"} if "vnni" in self.dot else {Op.DOT.value}
        if self.is_x86 and (self.lanes < 16 or "avx512bw" in self.features):
            features.add(Op.HALVES.value)
        if self.dot in ("avx2", "ssse3"):
            features.add(Op.DOT_SHORT.value)
        if self.dot in ("avx2", "avxvnni", "neon") or "avx512vl" in self.features:  # or LLVM hoists loads, and spills
            features.add(Op.IN_ORDER.value)
        if self.is_arm and "i8mm" in self.features:
            features.add(Op.DOT_PAIR.value)
        if self.is_arm or (self.dot and (self.lanes < 16 or "avx512bw" in self.features)):
            features.add(Op.LOOKUP.value)
        if self.is_arm or "f16c" in self.features:
            features |= {Op.FROM_HALF.value, Op.TO_HALF.value}
        registers = 32 if self.is_arm or "avx512vl" in self.features else 16
        return Capabilities(lanes=self.lanes, registers=registers, features=frozenset(features))

    @cached_property
    def flags(self) -> str:
        return ",".join([f"+{name}" for name in sorted(self.features)] + [f"-{name}" for name in sorted(self.absent)])

    @cached_property
    def key(self) -> str:
        return f"llvmlite {llvmlite.__version__} {self.triple} {self.cpu} {self.flags}"

    @property
    def _small_code_model(self) -> bool:
        """The default code model reaches constants through a register. The small one needs a contiguous object."""
        return self.is_x86 and "linux" in self.triple

    def machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        model = {"codemodel": "small", "reloc": "pic"} if self._small_code_model else {}
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.flags, opt=2, jit=True, **model)

    def optimize(self, text: str) -> tuple[Any, Any]:
        """The machine, and the optimized module that it can emit as an object or as assembly."""
        # A call into the C library needs a table of addresses. llvmlite aborts unless the object has writable data, in
        # whose page there is room for that.
        text += "\n@ggjit.writable = weak global i8 1\n" * self._small_code_model
        machine, module = self.machine(), binding.parse_assembly(text, binding.create_context())
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        module.verify()
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        # Kernels are vectorized and unrolled explicitly.
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = binding.create_pass_builder(machine, tuning)
        manager = passes.getModulePassManager()
        manager.run(module, passes)
        # llvmlite's own `close` misses this method, and would leave megabytes behind for each kernel.
        if dispose := getattr(binding.newpassmanagers.NewPassManager, "_dispose", None):
            dispose(manager)
            manager.detach()
        return machine, module

    def assemble(self, text: str) -> bytes:
        """Compiles IR text to an object. LLVM recurses along chains of instructions, so it may need a large stack."""
        if threading.current_thread() is threading.main_thread() and len(text) < SHALLOW_CHARACTERS:
            return self._assemble(text)
        return process.on_large_stack(lambda: self._assemble(text))

    def _assemble(self, text: str) -> bytes:
        with process.in_compiler():
            if not machine.has_room(COMPILING_BYTES + BYTES_PER_CHARACTER * len(text)):
                raise process.no_memory("compile a kernel")
            return self._emit(text)  # a function of its own, so that its LLVM objects are freed under the lock

    def _emit(self, text: str) -> bytes:
        machine, module = self.optimize(text)
        return bytes(machine.emit_object(module))

    @cached_property
    def _engine(self) -> Any:
        try:
            binding.check_jit_execution()
        except OSError:
            raise DeviceError(
                "this system forbids running code that was compiled at run time; allow it for Python "
                "(SELinux's execmem, systemd's MemoryDenyWriteExecute)"
            ) from None
        engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), self.machine(), use_lmm=self._small_code_model or None
        )
        # Without SSE4.1, rounding calls a function that only glibc has, and LLVM aborts on a missing one.
        for name, twin in (("roundevenf", "rintf"), ("roundeven", "rint")):
            if address := binding.address_of_symbol(twin):
                binding.add_symbol(name, address)
        return engine

    def load(self, code: bytes, *symbols: str) -> list[int]:
        """Maps an object into this process permanently, and returns the addresses of its functions."""
        with process.in_compiler():
            if not machine.can_map(LOADING_BYTES + 4 * len(code)):
                raise process.no_memory("load a kernel")
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            return [self._engine.get_function_address(symbol) for symbol in symbols]

    def load_text(self, text: str, *symbols: str) -> list[int]:
        """`load`, for IR that was not rendered from a kernel."""
        digest = hashlib.sha256(text.encode()).hexdigest()
        return self.load(cached(self.key, digest, lambda: self.assemble(text)), *symbols)


@cache
@process.in_compiler()
def host() -> Target:
    triple = binding.get_process_triple()
    try:
        flags = dict(binding.get_host_cpu_features())
    except RuntimeError:
        flags = {}
    if triple.startswith(ARM):
        flags |= {"neon": True, **machine.arm_extensions()}
    present = frozenset(name for name, has in flags.items() if has)
    return Target(triple, binding.get_host_cpu_name(), present, frozenset(flags) - present)
