"""What could take a process down, each run in one of its own: `python -m support.hazards NAME FOLDER DEVICE`."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import ggjit as gg
from support import cuda_shim

PROMPT, GREEDY = [5, 6, 7], {"temperature": 0, "ignore_eos": True}


def run(hazard, folder="", device="cpu", **environment):
    """What it prints. It must end well, and without a word on standard error."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-W", "ignore", "-m", __name__, hazard.__name__, str(folder), device]
    environment = os.environ | {"PYTHONPATH": paths} | environment
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout.strip()


def outcome(work):
    try:
        return work()
    except gg.Error as error:
        return type(error).__name__


def forever(work):
    """On a daemon thread. Returns once it has been done twice."""
    turns = threading.Semaphore(0)

    def loop():
        while True:
            work()
            turns.release()

    threading.Thread(target=loop, daemon=True).start()
    assert turns.acquire(timeout=300)
    assert turns.acquire(timeout=300)


def new_kernel(device):
    """One that no cache has."""
    factor = random.SystemRandom().randrange(1 << 20)
    return gg.map_custom(lambda x: x * float(factor), gg.tensor([1.0], device=device)).item() == factor


def in_child(check):
    """The child's exit code. It leaves as a program does, through the interpreter's exit."""
    if not (child := os.fork()):
        signal.alarm(120)
        sys.exit(not check())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def forking_amid_work(folder, device):
    model, x = gg.load(folder, device=device), gg.tensor(np.ones((64, 9000), "f4"))
    total, expected = gg.compile(gg.sum), model.generate(PROMPT, 8, **GREEDY).tokens
    states = model.hidden_states(PROMPT, -1)

    def works():
        same = model.generate(PROMPT, 8, **GREEDY).tokens == expected and total(x).item() == x.size
        return same and np.array_equal(model.hidden_states(PROMPT, -1), states) and new_kernel(device)

    forever(lambda: model.generate([9, 8], 100, **GREEDY))
    forever(lambda: (total(x), gg.sum(x).item(), model.hidden_states(PROMPT, -1)))
    forever(lambda: new_kernel(device))
    return [in_child(works) for _ in range(6)], works()


def forking_a_pool(folder, device):
    global _model
    _model = gg.load(folder, device=device)
    expected, begun = _answer(8), _model.stream(PROMPT, 8, **GREEDY)
    next(begun.deltas())
    with multiprocessing.get_context("fork").Pool(2) as pool:
        answers = pool.map(_answer, [8] * 4)
    return answers == [expected] * 4, in_child(lambda: begun.finish().tokens == expected)


def _answer(count):
    return _model.generate(PROMPT, count, **GREEDY).tokens


def forking_with_a_gpu(_, device):
    held = [gg.tensor([1.0], device=device), gg.compile(lambda x: x + x)]
    forever(lambda x=held[0] * 1: (x + x).item())

    def refused():
        uses = held[0].numpy, lambda: held[1](held[0]), lambda: gg.tensor([1.0], device=device)
        outcomes = set(map(outcome, uses))
        del uses, held[:]
        gc.collect()
        return outcomes == {"DeviceError"} and (gg.tensor([1.0]) * 2).item() == 2

    held[1](held[0])
    return [in_child(refused) for _ in range(3)], held[1](held[0]).item()


def leaving_threads_at_work(_, device):
    x = gg.tensor(np.ones((64, 9000), "f4"), device=device)
    forever(lambda: gg.sum(x).item())
    forever(lambda: new_kernel(device))
    return "left"


def leaving_requests_unfinished(folder, device):
    global _streams
    model = gg.load(folder, device=device)
    _streams = [model.stream(PROMPT, None, **GREEDY).deltas() for _ in range(2)]
    next(_streams[0])
    asyncio.new_event_loop().run_until_complete(anext(_streams[1]))
    forever(lambda: outcome(lambda: model.logits(PROMPT)))
    return "left"


def interrupting(_, device):
    """Ctrl-C at many moments, the last just before the exit."""
    x, armed = gg.tensor(np.ones((256, 4096), "f4"), device=device), []
    total = gg.compile(gg.sum)

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    total(x).item()
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook, results = lambda _: None, set()  # one may land in a finalizer
    for turn in range(60):
        results.add(total(x).item())
        with contextlib.suppress(KeyboardInterrupt):
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, 0.0001 * (1 + turn))
            while armed:
                total(x).item()
        gc.collect(1)
    return results


def using_from_a_signal_handler(folder, device):
    model, outcomes, busy = gg.load(folder, device=device), set(), threading.Lock()

    def handle(*_):
        if busy.acquire(blocking=False):
            outcomes.add(outcome(lambda: model.logits(PROMPT).shape[0]))
            outcomes.add((gg.tensor([1.0]) * 2).item())
            turns.append(model.close() if len(turns) > 50 else None)
            busy.release()

    turns = []
    handle()
    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    ending = outcome(lambda: model.generate(PROMPT, None, **GREEDY))
    signal.setitimer(signal.ITIMER_REAL, 0)
    return ending, sorted(map(str, outcomes))


def cutting_a_file_short_amid_reads(folder, _):
    """With the checks before a read switched off, so that the read itself meets the missing pages."""
    from ggjit.backends.mappings import MappedFile

    MappedFile._has_changed = lambda _: False
    outcomes = []
    for number, use in enumerate([lambda x: gg.sum(x).item(), lambda x: x.numpy()] * 2):
        gg.save_gguf(path := Path(folder, f"{number}.gguf"), {"x": np.ones((512, 1024), "f4")}, {})
        x = gg.GGUF(path).tensors["x"]
        os.truncate(path, 8192)
        outcomes.append(outcome(lambda: use(x)))  # noqa: B023
    return outcomes, in_child(lambda: _read_past_the_end(Path(folder, "other")))


def _read_past_the_end(path):
    path.write_bytes(bytes(1 << 16))
    array = np.memmap(path, mode="r")
    os.truncate(path, 0)
    return array.sum()


def running_out_of_address_space(folder, device):
    """Under ever higher caps, each in a fresh child with no kernel cache."""
    import resource

    def attempt(spare):
        os.environ["GGJIT_CACHE_DIR"] = os.devnull
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + spare
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            gg.load(folder, device=device).generate(PROMPT, 2, **GREEDY)
        except gg.OutOfMemoryError:
            os._exit(12)
        return True

    gg.load, gg.tensor([1.0], device=device)
    codes = []
    for megabytes in range(0, 1024, 12):
        codes.append(in_child(lambda: attempt(megabytes << 20)))  # noqa: B023
        if not codes[-1]:
            break
    return list(dict.fromkeys(codes))


def _holdings(device):
    gc.collect()
    counts = {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "objects": len(gc.get_objects()),
        "buffers": sum(isinstance(each, gg.backends.Buffer) for each in gc.get_objects()),
        "kilobytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 10,
    }
    if "webgpu" in device:
        counts["device"] = sys.modules["wgpu"].diagnostics.object_counts.get_dict()["total"]["count"]
    if "cuda" in device and not cuda_shim.has_real_driver():
        counts["device"] = cuda_shim.install().bytes_held
    return counts


def _growth(work, times, device):
    for _ in range(3):
        work()
    before = _holdings(device)
    for _ in range(times):
        work()
    return {name: count - before[name] for name, count in _holdings(device).items()}


def loading_and_closing(folder, device):
    def once():
        with gg.load(folder, device=device) as model:
            model.generate("Hello", 3, **GREEDY)
            asyncio.run(first(model.stream(PROMPT, 1, **GREEDY)))
        while any(thread.name == "ggjit-engine" for thread in threading.enumerate()):
            time.sleep(0.001)

    async def first(stream):
        await anext(stream.deltas())

    return _growth(once, int(os.environ.get("TIMES", 100)), device)


def making_small_graphs(_, device):
    def once():
        x = gg.tensor([random.random()] * random.randrange(1, 8), device=device)
        gg.compile(lambda x: x * random.random())(x + x).numpy()

    for _ in range(50):
        once()
    return _growth(once, int(os.environ.get("TIMES", 1000)), device)


if __name__ == "__main__":
    if "cuda" in sys.argv[3] and not cuda_shim.has_real_driver():
        cuda_shim.install()
    print(globals()[sys.argv[1]](*sys.argv[2:]))
