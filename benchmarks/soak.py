"""A soak of `ggjit serve` under a memory cap, with mixed clients, and then the same traffic on llama-server.

It exits with 1 if ggjit gives a 5xx or fails a health check, or if its memory grows. It needs Linux.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import resource
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import numpy as np

GROWTH = 0.05  # of resident memory, that the last third of the run may add to the peak before it
WORDS = " ".join(topics.values()).split()
CONTEXT = 4096
# Each kind of client: how many there are, and its mean pause between requests in seconds.
CLIENTS = {
    "chat": (16, 20),
    "agent": (4, 15),
    "document": (2, 30),
    "leaver": (4, 20),
    "staller": (3, 10),
    "embed": (3, 20),
}


def text(chance, words):
    start = chance.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


class Run:
    def __init__(self, http, seconds):
        self.http, self.end = http, time.monotonic() + seconds
        self.statuses, self.first, self.paces, self.tokens = Counter(), defaultdict(list), [], 0

    async def chat(self, kind, messages, tokens):
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        began, pieces, times = time.monotonic(), [], []
        async with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            status = response.status_code
            async for line in response.aiter_lines():
                event = json.loads(line[6:]) if line.startswith("data: {") else {}
                status = 500 if "error" in event else status
                if piece := (event.get("choices") or [{}])[0].get("delta", {}).get("content"):
                    pieces.append(piece)
                    times.append(time.monotonic())
                    if len(pieces) == 3 and kind in ("leaver", "staller"):
                        await asyncio.sleep(20 * (kind == "staller"))
                        break
        self.statuses[status] += 1
        self.tokens += len(pieces)
        self.first[kind] += [each - began for each in times[:1]]
        self.paces += [(len(times) - 1) / (times[-1] - times[0])] if kind == "chat" and len(times) > 9 else []
        return "".join(pieces)

    async def client(self, kind, number):
        chance, messages = random.Random(f"{kind} {number}"), []
        for turn in itertools.count():
            await asyncio.sleep(min(chance.expovariate(1 / CLIENTS[kind][1]), max(self.end - time.monotonic(), 0)))
            if time.monotonic() >= self.end:
                return
            if kind == "embed":
                body = {"input": [text(chance, chance.randint(5, 40)) for _ in range(16)]}
                self.statuses[(await self.http.post("/v1/embeddings", json=body)).status_code] += 1
                continue
            if kind != "agent":
                messages = []
            elif turn % 6 == 0:  # all agents have the same long instructions
                messages = [{"role": "system", "content": text(random.Random(0), 600)}]
            messages.append({"role": "user", "content": text(chance, chance.randint(*LENGTHS.get(kind, (5, 60))))})
            answer = await self.chat(kind, messages, 200 if kind in ("leaver", "staller") else chance.randint(16, 96))
            messages.append({"role": "assistant", "content": answer})

    async def watch(self, pid):
        """Resident MiB, every two seconds."""
        memory = []
        while time.monotonic() < self.end:
            self.statuses[f"health {(await self.http.get('/health')).status_code}"] += 1
            memory.append(int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10)
            await asyncio.sleep(2)
        return memory


LENGTHS = {"document": (600, 1400)}


async def soak(url, pid, seconds):
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, limits=limits) as http:
        while (await http.get("/health")).status_code != 200:
            await asyncio.sleep(0.2)
        await Run(http, 0).chat("warm-up", [{"role": "user", "content": text(random.Random(1), 100)}], 4)
        await http.post("/v1/embeddings", json={"input": "warm-up"})
        run = Run(http, seconds)
        clients = [run.client(kind, number) for kind, (count, _) in CLIENTS.items() for number in range(count)]
        memory, *_ = await asyncio.gather(run.watch(pid), *clients)
        counters = re.findall(r"^ggjit_(preemptions)_total (\S+)", (await http.get("/metrics")).text, re.M)
    firsts = {"all": list(itertools.chain(*run.first.values())), **run.first}
    return {
        "statuses": {str(key): count for key, count in run.statuses.items()},
        "tokens a second": round(run.tokens / seconds, 1),
        "a chat's median tokens a second": round(float(np.median(run.paces)), 1),
        "first token, median and 99th": {k: np.percentile(v, [50, 99]).round(2).tolist() for k, v in firsts.items()},
        "peak MiB of each third": [int(part.max()) for part in np.array_split(memory, 3)],
        **dict(counters),
    }


def measure(command, seconds, cap=None):
    """`cap` is the MiB of address space that the server gets beyond what it has once it is listening."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://127.0.0.1:[1-9]\d*", line)))
            subprocess.Popen(["cat"], stdin=server.stdout, stdout=sys.stderr if cap else subprocess.DEVNULL)
            if cap:
                size = int(re.search(r"VmSize:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10
                resource.prlimit(server.pid, resource.RLIMIT_AS, (size + (cap << 20),) * 2)
            return asyncio.run(soak(url, server.pid, seconds))
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--cap", type=int, default=400, help="MiB of address space, beyond what it starts with")
    parser.add_argument("--peer", help="llama-server's path. It has no cap, since it cannot work within one")
    options = parser.parse_args()
    flags = ["-m", options.model, "--host", "127.0.0.1", "--port", "0", "-np", "16", "--pooling", "mean"]
    ours = [sys.executable, "-m", "ggjit", "serve", *flags, "-c", str(CONTEXT), "--device", "cpu"]
    report = measure(ours, 60 * options.minutes, options.cap)
    print("ggjit", json.dumps(report, indent=1), flush=True)
    if options.peer:
        theirs = [options.peer, *flags, "-c", str(16 * CONTEXT), "--embeddings"]
        print("llama-server", json.dumps(measure(theirs, 60 * options.minutes), indent=1))
    *earlier, last = report["peak MiB of each third"]
    sys.exit(any(key.split()[-1] >= "500" for key in report["statuses"]) or last > (1 + GROWTH) * max(earlier))


if __name__ == "__main__":
    main()
