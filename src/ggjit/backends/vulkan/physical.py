"""The machine's Vulkan devices: what each offers, what ggjit turns on, and what kernels may then assume."""

import struct
from functools import cache
from typing import Any

from ggjit.backends.device_spec import power_of_two
from ggjit.backends.gpu import BEST_FIRST, Kind
from ggjit.backends.vulkan.api import VERSION_1_1, VERSION_1_3, Instance, info, instance, packed
from ggjit.lang import I32, Capabilities
from ggjit.lang.ir import Op

KINDS: dict[int, Kind] = {1: "integrated", 2: "discrete", 3: "integrated"}  # the last is a virtual machine's
INTEL, AMD_DRIVERS = 0x8086, (1, 2)  # a PCI vendor, and the ids of AMD's own two drivers
COMPUTE_STAGE, COMPUTE_QUEUE, SHUFFLES, SUBGROUP_SCOPE = 0x20, 0x2, 0x10, 3
MATRIX_EXTENSION, BUDGET_EXTENSION = b"VK_KHR_cooperative_matrix", b"VK_EXT_memory_budget"
# Each structure's count of flags, and the places of those that ggjit turns on.
FEATURES = {
    "CooperativeMatrixFeatures": (2, {"cooperativeMatrix": 0}),
    "Vulkan13Features": (15, {"subgroupSizeControl": 7, "computeFullSubgroups": 8, "shaderIntegerDotProduct": 13}),
    "Vulkan12Features": (47, {
        "storageBuffer8BitAccess": 2, "shaderFloat16": 7, "shaderInt8": 8, "shaderSubgroupExtendedTypes": 34,
        "bufferDeviceAddress": 38, "vulkanMemoryModel": 41,
    }),
    "Vulkan11Features": (12, {"storageBuffer16BitAccess": 0}),
    "Features2": (55, {"shaderFloat64": 39, "shaderInt64": 40}),
}  # fmt: skip
FOR_TILES = {"cooperativeMatrix", "shaderFloat16", "shaderInt8"}
REQUIRED = {name for _, places in FEATURES.values() for name in places} - FOR_TILES - {"shaderFloat64"}
ELEMENTS = {(3, 3, 5, 5): "i8", (0, 0, 1, 1): "f16"}  # by the component types of A, B, C and the result


class PhysicalDevice:
    def __init__(self, vk: Instance, handle: int) -> None:
        self.vk, self.handle = vk, handle
        vk.call("GetPhysicalDeviceProperties", handle, properties := packed("824x"))
        self.version, release, vendor, model, kind, name, uuid = struct.unpack_from("5I256s16s", properties)
        self.ids, self.kind, self.name = (vendor, model), KINDS.get(kind, "software"), _text(name)
        self.driver, self.driver_version = 0, f"{release} {uuid.hex()}"
        self.features: set[str] = set()
        self.tiles: tuple[tuple[str, int, int, int], ...] = ()
        listed = vk.list("EnumerateDeviceExtensionProperties", (handle, 0), "256sI")
        self.extensions = {MATRIX_EXTENSION, BUDGET_EXTENSION} & {each.split(b"\0")[0] for each, _ in listed}
        self.lacks = ["Vulkan 1.3"]
        if self.version >= VERSION_1_3:
            chain = self.feature_chain(set())
            vk.call("GetPhysicalDeviceFeatures2", handle, chain["Features2"])
            for structure, data in chain.items():
                count, places = FEATURES[structure]
                flags = struct.unpack_from(f"16x{count}I", data)
                self.features |= {name for name, place in places.items() if flags[place]}
            self.lacks = sorted(REQUIRED - self.features)
            self._read_limits(properties)

    def feature_chain(self, wanted: set[str]) -> dict[str, Any]:
        chain, last = {}, 0
        for structure, (count, places) in FEATURES.items():
            if "Matrix" not in structure or MATRIX_EXTENSION in self.extensions:
                on = {place for name, place in places.items() if name in wanted}
                chain[structure] = last = info(structure, f"{count}I", *(n in on for n in range(count)), next=last)
        return chain

    def _properties(self, name: str, format: str) -> tuple[Any, ...]:
        data = info(name, f"{struct.calcsize(format)}x")
        self.vk.call("GetPhysicalDeviceProperties2", self.handle, info("Properties2", "824x", next=data))
        return struct.unpack_from(format, data, 16)

    def _read_limits(self, properties: Any) -> None:
        self.most_allocations, self.shared_bytes, *grid, threads, across = struct.unpack_from("332xI176x6I", properties)
        operations, allocation = self._properties("Vulkan11Properties", "56xI28xQ")
        self.grid, self.largest = min(grid), min(allocation, *self._properties("Maintenance4Properties", "Q"))
        self.driver, name, release = self._properties("DriverProperties", "I256s256s4x")
        self.driver_version += f" {_text(name)} {_text(release)}"
        (self.keeps_nans,) = self._properties("FloatControlsProperties", "12xI52x")
        least, most, subgroups, stages = self._properties("SubgroupSizeControlProperties", "4I")
        # Intel's registers suit 16 threads. Where the size cannot be chosen, only the least is sure.
        self.sets_subgroup, self.shuffles = bool(stages & COMPUTE_STAGE), bool(operations & SHUFFLES)
        self.subgroup = min(max(16 if self.ids[0] == INTEL else 32, least), most) if self.sets_subgroup else least
        self.workgroup = power_of_two(
            min(threads, across, subgroups * self.subgroup if self.sets_subgroup else threads)
        )
        self.is_subgroup_exact = self.sets_subgroup or least == most
        # AMD's drivers emulate tiles on cards before RDNA 3, the first with fast dot products of mixed signs. Intel's
        # tiles are laid out for its least subgroup.
        (mixed_signs,) = self._properties("ShaderIntegerDotProductProperties", "20xI96x")
        is_slow = (self.driver in AMD_DRIVERS and not mixed_signs) or (self.ids[0] == INTEL and self.subgroup > least)
        if self.features >= FOR_TILES and self.is_subgroup_exact and not is_slow:
            self.tiles = self._tiles()

    def _tiles(self) -> tuple[tuple[str, int, int, int], ...]:
        """For each type of element, the largest shape of those that the kernels can use."""
        if not self._properties("CooperativeMatrixStages", "I")[0] & COMPUTE_STAGE:
            return ()
        query, blank = "GetPhysicalDeviceCooperativeMatrixPropertiesKHR", info("CooperativeMatrixProperties").raw
        listed = sorted(self.vk.list(query, (self.handle,), "16x9I4x", blank))  # shape, types, saturation, scope
        usable = [each for each in listed if each[7:] == (False, SUBGROUP_SCOPE)]
        shapes = [(ELEMENTS.get(each[3:7]), each[0], each[1], each[2]) for each in usable]
        best, floats = {}, {(m, n) for element, m, n, _ in shapes if element == "f16"}  # int8's sums become f32s too
        for element, m, n, k in shapes:
            fits = {m, n} <= {8, 16} and k in (8, 16, 32 if element == "i8" else 16) and m <= self.subgroup <= 32
            if element and fits and (m, n) in floats:
                best[element] = element, m, n, k
        return tuple(sorted(best.values()))

    def capabilities(self) -> Capabilities:
        # Packing to f16 is left out, since a driver may round it either way. Any driver may reorder arithmetic.
        features = {"i64", "fast_math", Op.DOT, Op.FROM_HALF}
        optional = {"f64": "shaderFloat64" in self.features, Op.EXCHANGE: self.shuffles, Op.MATRIX: self.tiles}
        features |= {name for name, offered in optional.items() if offered}
        sizes = {"workgroup": self.workgroup, "shared_bytes": self.shared_bytes, "subgroup": self.subgroup}
        return Capabilities(I32, features=frozenset(features), tiles=self.tiles, **sizes)

    def queue_family(self) -> int:
        """One that only computes, if there is one, so that the display does not wait behind a prompt."""
        families = self.vk.list("GetPhysicalDeviceQueueFamilyProperties", (self.handle,), "I20x")
        return min((flags & 1, number) for number, (flags,) in enumerate(families) if flags & COMPUTE_QUEUE)[1]

    def memory(self) -> tuple[list[tuple[int, int]], dict[int, tuple[int, int, int]]]:
        """Each memory type's flags and heap. And the size, budget and use of each heap that tensors may be in."""
        counts = info("MemoryBudgetProperties", "256x")
        memory = info("MemoryProperties2", "520x", next=counts if BUDGET_EXTENSION in self.extensions else 0)
        self.vk.call("GetPhysicalDeviceMemoryProperties2", self.handle, memory)
        type_count, types, heap_count, listed = struct.unpack_from("16xI256sI256s", memory)
        heaps = dict(enumerate(struct.iter_unpack("QI4x", listed[: 16 * heap_count])))  # size and flags
        if self.kind == "discrete":  # its other device-local heap is the small window that the host can map
            heaps = dict([max(heaps.items(), key=lambda heap: (heap[1][1] & 1, heap[1][0]))])
        budgets, used = (struct.unpack_from("16Q", counts, at) for at in (16, 144))
        usable = {n: (size, budgets[n], used[n]) for n, (size, _) in heaps.items()}
        return list(struct.iter_unpack("II", types[: 8 * type_count])), usable

    def budget(self) -> tuple[int, int | None]:
        sizes, budgets, used = zip(*self.memory()[1].values(), strict=True)
        return (sum(map(min, sizes, budgets)), sum(used)) if any(budgets) else (sum(sizes), None)


def _text(field: bytes) -> str:
    return field.split(b"\0")[0].decode(errors="replace")


@cache
def physical_devices() -> list[PhysicalDevice]:
    """Discrete GPUs come first. A card with several drivers is listed once, with the one that offers most."""
    vk = instance()
    found = [PhysicalDevice(vk, handle) for (handle,) in vk.list("EnumeratePhysicalDevices", (vk.handle,), "P")]
    found = [each for each in found if each.version >= VERSION_1_1]
    best: dict[tuple[int, int], int] = {}
    for each in sorted(found, key=lambda each: (bool(each.lacks), -len(each.tiles))):
        best.setdefault(each.ids, each.driver)
    return sorted(
        (each for each in found if each.driver == best[each.ids]), key=lambda each: BEST_FIRST.index(each.kind)
    )
