"""What is found out about a machine, from the files and the calls of made-up ones."""

import ctypes
import struct
from types import SimpleNamespace

import pytest

from ggjit.backends.cpu import target
from ggjit.system import machine

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """35 25 0:31 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
36 25 0:32 {root} /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct
37 25 0:33 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


@pytest.fixture
def linux(monkeypatch):
    """The files of a machine with 8 cores of 2 threads each."""
    files = {f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(machine, "_read", lambda path: files.get(path, ""))
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return files


@pytest.mark.parametrize(("allowed", "cores"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 9, 10}, 3), ({20, 21}, 2)])
def test_threads_of_one_core_count_once(linux, monkeypatch, allowed, cores):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(allowed))
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("group", "limits", "cores"),
    [
        ("/", {"": "max 100000"}, 8),
        ("/", {"": "150000 100000"}, 2),
        ("/", {"": "1000 100000"}, 1),
        ("/", {"": "1200000 100000"}, 8),
        ("/pods/a/b", {"/pods/a/b": "max 100000", "/pods/a": "300000 100000", "/pods": "500000 100000"}, 3),
        ("/pods/a/b", {"/pods/a/b": "100000 50000", "/pods/other": "100000 100000"}, 2),
    ],
)
def test_the_tightest_quota_of_version_2_holds(linux, group, limits, cores):
    linux.update({f"/sys/fs/cgroup{path}/cpu.max": limit for path, limit in limits.items()})
    linux.update({"/proc/self/cgroup": f"0::{group}", "/proc/self/mountinfo": V2})
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("root", "limits", "cores"),
    [
        ("/", {"": -1, "/docker": -1, "/docker/c 1": -1}, 8),
        ("/", {"": -1, "/docker": 400000, "/docker/c 1": -1}, 4),
        ("/docker", {"": -1, "/c 1": 250000}, 3),
        (r"/docker/c\0401", {"": 200000}, 2),  # a container is shown only its own group
        ("/elsewhere", {"": 500000}, 5),
    ],
)
def test_the_tightest_quota_of_version_1_holds(linux, root, limits, cores):
    for path, quota in limits.items():
        linux[f"/sys/fs/cgroup/cpu,cpuacct{path}/cpu.cfs_quota_us"] = str(quota)
        linux[f"/sys/fs/cgroup/cpu,cpuacct{path}/cpu.cfs_period_us"] = "100000"
    linux["/proc/self/cgroup"] = "5:cpu,cpuacct:/docker/c 1\n3:cpuset:/other\n0::/"
    linux["/proc/self/mountinfo"] = V1.format(root=root)
    assert machine.usable_cores() == cores


def clocks(*groups):
    return {"cpufreq/cpuinfo_max_freq": [1000 * mhz for count, mhz in groups for _ in range(count)]}


def capacities(*groups):
    return {"cpu_capacity": [capacity for count, capacity in groups for _ in range(count)]}


# Cores with two threads, the classes that Intel lists, and each logical processor's files
RAPTOR_LAKE = 8, {"core": "0-15", "atom": "16-31"}, clocks((8, 5500), (4, 5800), (4, 5500), (16, 4500))
METEOR_LAKE = 6, {"core": "0-11", "atom": "12-21"}, clocks((12, 4800), (8, 3800), (2, 2500))
PROCESSORS = {
    "raptor lake": (RAPTOR_LAKE, None, [8, 24]),
    "its efficiency cores alone": (RAPTOR_LAKE, range(16, 32), [16]),
    "some of each": (RAPTOR_LAKE, {0, 1, 9, 30, 31}, [2, 4]),
    "meteor lake": (METEOR_LAKE, None, [6, 14, 16]),
    "arrow lake": ((0, {"core": "0-1,10-13", "atom": "2-9", "lowpower": "14,15"}, clocks((16, 0))), None, [6, 14, 16]),
    "compact cores": ((12, {}, capacities((24, 1024)) | clocks((8, 5100), (16, 3300))), None, [4, 12]),
    "favoured cores": ((10, {}, clocks((4, 4700), (16, 4500))), None, [10]),
    "a die with more cache": ((16, {}, clocks((16, 5250), (16, 5750))), None, [16]),
    "a phone": ((0, {}, capacities((4, 260), (3, 700), (1, 1024))), None, [1, 4, 8]),
    "a prime core that is close": ((0, {}, capacities((3, 280), (4, 855), (1, 1024))), None, [5, 8]),
    "little cores with a high clock": ((0, {}, capacities((4, 414), (4, 1024)) | clocks((8, 2000))), None, [4, 8]),
}  # fmt: skip


def install(files, monkeypatch, processor, allowed=None):
    doubled, classes, numbers = processor
    files.clear()
    files.update({f"/sys/devices/cpu_{name}/cpus": cpus for name, cpus in classes.items()})
    for name, values in numbers.items():
        for cpu, value in enumerate(values):
            siblings = f"{cpu & ~1}-{cpu | 1}" if cpu < 2 * doubled else str(cpu)
            files[f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
            files[f"/sys/devices/system/cpu/cpu{cpu}/{name}"] = str(value or "")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(allowed or range(len(values))))


@pytest.mark.parametrize(("processor", "allowed", "counts"), PROCESSORS.values(), ids=PROCESSORS)
def test_classes_of_cores_on_linux(linux, monkeypatch, processor, allowed, counts):
    install(linux, monkeypatch, processor, allowed)
    assert machine.thread_counts() == counts


@pytest.mark.parametrize(("quota", "counts"), [(4, [4]), (8, [8]), (10, [8, 10])])
def test_a_quota_goes_to_the_fast_cores_first(linux, monkeypatch, quota, counts):
    install(linux, monkeypatch, RAPTOR_LAKE)
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    assert machine.thread_counts() == counts


def pretend(monkeypatch, platform, **functions):
    library = SimpleNamespace(**functions)
    calls = {"CDLL": lambda _: library, "windll": SimpleNamespace(kernel32=library)}
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(machine, "ctypes", SimpleNamespace(**vars(ctypes) | calls))
    monkeypatch.setattr(machine, "_read", lambda _: "")


def macos(monkeypatch, values):
    def sysctlbyname(name, value, *_):
        if name.decode() in values:
            ctypes.memmove(value, struct.pack("<i", values[name.decode()]), 4)

    pretend(monkeypatch, "darwin", sysctlbyname=sysctlbyname)


def test_cores_on_macos(monkeypatch):
    macos(monkeypatch, {"hw.physicalcpu": 6, "hw.logicalcpu": 12})
    assert machine.thread_counts() == [6]


@pytest.mark.parametrize(("levels", "counts"), [([8], [8]), ([4, 6], [4, 10]), ([2, 4, 6], [2, 6, 12])])
def test_classes_of_cores_on_macos(monkeypatch, levels, counts):
    named = {f"hw.perflevel{level}.physicalcpu": count for level, count in enumerate(levels)}
    macos(monkeypatch, {"hw.physicalcpu": sum(levels), "hw.nperflevels": len(levels), **named})
    assert machine.thread_counts() == counts


@pytest.mark.parametrize(("affinity", "counts"), [(0x3F, [2, 3, 4]), (0x03, [1]), (0x16, [2, 3]), (0x30, [1, 2])])
def test_cores_on_windows(monkeypatch, affinity, counts):
    # Relationship, size, flags, efficiency class, reserved, count of groups, then a GROUP_AFFINITY
    cores = [(1, 2, 1, 0x03), (1, 2, 1, 0x0C), (0, 0, 1, 0x10), (0, 1, 1, 0x20)]
    records = b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, *core, 0) for core in cores)

    def information(_, into, size):
        size.contents.value = len(records)
        return into is not None and ctypes.memmove(into, records, len(records))

    def masks(_, mine, every):
        mine.contents.value, every.contents.value = affinity, 0x3F

    pretend(monkeypatch, "win32", GetLogicalProcessorInformationEx=information, GetProcessAffinityMask=masks)
    assert machine.thread_counts() == counts


def chosen(monkeypatch, triple, flags):
    """The instructions for one token and whether there are any for two, where LLVM itself finds `flags`."""
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: triple)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: flags)
    found = target.host.__wrapped__()
    return found.dot, "dot_pair" in found.caps.features


@pytest.mark.parametrize(
    ("cores", "expected"),
    [
        (["fp asimd crc32"], ("neon", False)),
        (["fp asimd atomics asimddp"] * 2, ("dotprod", False)),
        (["fp asimd asimddp sve svei8mm i8mm bf16"] * 2, ("dotprod", True)),
        (["fp asimd asimddp i8mm", "fp asimd asimddp"], ("dotprod", False)),
    ],
)
def test_arm_extensions_on_linux(linux, monkeypatch, cores, expected):
    linux["/proc/cpuinfo"] = "\n".join(f"processor\t: {n}\nFeatures\t: {each}\n" for n, each in enumerate(cores))
    assert chosen(monkeypatch, "aarch64-unknown-linux-gnu", {"neon": True}) == expected


@pytest.mark.parametrize("i8mm", [None, 0, 1])
def test_arm_extensions_on_macos(monkeypatch, i8mm):
    macos(monkeypatch, {} if i8mm is None else {"hw.optional.arm.FEAT_I8MM": i8mm})
    assert chosen(monkeypatch, "arm64-apple-darwin23.1.0", {}) == ("dotprod", i8mm == 1)


@pytest.mark.parametrize(("present", "expected"), [((), ("neon", False)), ((43, 66), ("dotprod", True))])
def test_arm_extensions_on_windows(monkeypatch, present, expected):
    pretend(monkeypatch, "win32", IsProcessorFeaturePresent=present.__contains__)
    assert chosen(monkeypatch, "aarch64-pc-windows-msvc", {}) == expected


@pytest.mark.parametrize(("vex", "evex", "expected"), [(0, 0, "avx2"), (1, 0, "avxvnni"), (1, 1, "avx512vnni")])
def test_x86_takes_the_best_that_is_switched_on(monkeypatch, vex, evex, expected):
    flags = {"ssse3": True, "avx2": True, "avxvnni": vex, "avx512vnni": evex}
    assert chosen(monkeypatch, "x86_64-pc-windows-msvc", flags) == (expected, False)
