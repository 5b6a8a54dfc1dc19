"""Picks, from a device's capabilities, the schedule for each kernel that has more than one."""

from ggjit.dtypes import Interleaved
from ggjit.kernels import attention_cpu, product_cpu
from ggjit.lang import Capabilities


def product_layout(caps: Capabilities, columns: int) -> Interleaved:
    return Interleaved(columns, rows=caps.lanes, unit=4)


def attention_splits(caps: Capabilities) -> int:
    return 4


packed_product, dense_product, attend = product_cpu.packed, product_cpu.dense, attention_cpu.attend
