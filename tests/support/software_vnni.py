"""VNNI's kernels on any x86-64 processor."""

import re
from dataclasses import dataclass

from llvmlite.binding import llvm_version_info

from ggjit.backends.cpu.target import Target, host


@dataclass(frozen=True)
class WithSoftwareVnni(Target):
    """Has VNNI's schedules and operands, but vpdpbusd is a function written from Intel's definition."""

    def assemble(self, text):
        n = int(found[1]) // 32 if (found := re.search(r"vpdpbusd\.(\d+)", text)) else self.lanes
        words, octets, wide = f"<{n} x i32>", f"<{4 * n} x i8>", f"<{4 * n} x i32>"
        given = octets if llvm_version_info >= (22,) else words
        lines = [f"%{name}8 = bitcast {given} %{name} to {octets}" for name in "xy"]
        lines += [f"%a = zext {octets} %x8 to {wide}", f"%b = sext {octets} %y8 to {wide}", f"%p = mul {wide} %a, %b"]
        for i in range(4):
            mask = ", ".join(f"i32 {4 * lane + i}" for lane in range(n))
            lines.append(f"%p{i} = shufflevector {wide} %p, {wide} poison, {words} <{mask}>")
            lines.append(f"%s{i + 1} = add {words} %s{i}, %p{i}")
        function = f"define internal {words} @vnni({words} %s0, {given} %x, {given} %y) noinline {{\n"
        text = re.sub(r"declare .*vpdpbusd.*", "\n".join([function, *lines, f"ret {words} %s4 }}"]), text)
        return Target(self.triple, self.cpu, self.features - {"avxvnni", "avx512vnni"}).assemble(
            re.sub(r"llvm.x86.avx512.vpdpbusd.\d+", "vnni", text)
        )

    @property
    def key(self):
        return f"software vnni {self.lanes}"


AVX512_VNNI = WithSoftwareVnni(host().triple, "x86-64", frozenset({"avx512vnni"}))
