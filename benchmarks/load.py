"""A bounded load run on loopback, which exits with 1 for a wrong answer, a place that stays taken, or growing memory.

Many clients send greedy chats, all different, to one `ggjit serve`, and drop a tenth of them mid-stream. Each answer is
compared with that of a second server, which runs one request at a time and keeps no cache.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import openai
from prometheus_client.parser import text_string_to_metric_families

SAMPLES = 10  # of memory, evenly spaced in requests
GROWTH = 0.05  # of resident memory, that the second half of the run may add to the first half's peak
CANCEL_AFTER = 3  # pieces of text
SYSTEMS = ("You are a poet.", "You are a patient teacher, who explains things to children.", "Answer briefly.")
FORMS = ("Tell me about {} {}.", "Write a story of {} {}.", "What would you do with {} {}?", "Describe {} {}.")
THINGS = ("rivers", "clocks", "foxes", "ships", "violins", "bridges", "comets", "apples", "engines", "glaciers")


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    stream: bool
    cancelled: bool


def make_requests(count: int) -> list[Request]:
    """They share system prompts, so that they share cache too."""
    chance, requests = random.Random(0), []
    for number in range(count):
        question = chance.choice(FORMS).format(number + 2, chance.choice(THINGS))
        messages = [{"role": "system", "content": chance.choice(SYSTEMS)}, {"role": "user", "content": question}]
        cancelled = number % 10 == 5
        body = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": chance.randint(8, 32)}
        if cancelled:  # long enough that it is still running when its client leaves
            body |= {"max_tokens": 128, "extra_body": {"ignore_eos": True}}
        requests.append(Request(body, cancelled or chance.random() < 0.7, cancelled))
    return requests


@asynccontextmanager
async def server(*flags: str) -> AsyncIterator[openai.AsyncOpenAI]:
    command = [
        sys.executable,
        "-m",
        "ggjit",
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--api-key",
        "load",
        *flags,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (ready := process.stdout.readline()):
                sys.exit("the server did not start")
            url, direct = f"{ready.split()[-1]}/v1", openai.DefaultAsyncHttpxClient(trust_env=False)
            async with openai.AsyncOpenAI(base_url=url, api_key="load", max_retries=0, http_client=direct) as client:
                yield client
        finally:
            process.terminate()


async def ask(client: openai.AsyncOpenAI, request: Request) -> tuple[str, str | None]:
    """The text, and why it ended."""
    if not request.stream:
        (choice,) = (await client.chat.completions.create(**request.body)).choices
        return choice.message.content, choice.finish_reason
    pieces, reason = [], None
    async with await client.chat.completions.create(stream=True, **request.body) as chunks:
        async for chunk in chunks:
            (choice,) = chunk.choices
            pieces += [choice.delta.content] if choice.delta.content else []
            reason = choice.finish_reason
            if request.cancelled and len(pieces) == CANCEL_AFTER:
                break
    return "".join(pieces), reason


async def metrics(client: openai.AsyncOpenAI) -> dict[str, float]:
    text = await client.get(str(client.base_url.join("/metrics")), cast_to=str)
    return {each.name: each.value for family in text_string_to_metric_families(text) for each in family.samples}


async def crowd(client: openai.AsyncOpenAI, requests: list[Request], clients: int) -> tuple[list[Any], dict[str, Any]]:
    answers, memory, todo = {}, [], iter(enumerate(requests))

    async def one_client() -> None:
        for number, request in todo:
            answers[number] = await ask(client, request)
            if (done := len(answers)) % max(len(requests) // SAMPLES, 1) == 0:
                now = await metrics(client)
                sizes = now["process_resident_memory_bytes"], now["ggjit_cache_bytes"]
                memory.append((done, *(round(size / 2**20, 1) for size in sizes)))

    began = time.perf_counter()
    await asyncio.gather(*(one_client() for _ in range(clients)))
    seconds = time.perf_counter() - began
    await asyncio.sleep(0.2)  # for the last disconnection to arrive
    last = await metrics(client)
    report = {
        "seconds": round(seconds, 1),
        "generated_tokens": int(last["ggjit_generated_tokens_total"]),
        "left_running": int(last["ggjit_requests_running"] + last["ggjit_requests_waiting"]),
        "memory": [dict(zip(("requests", "resident_mib", "cache_mib"), each, strict=True)) for each in sorted(memory)],
    }
    return [answers[number] for number in range(len(requests))], report


async def run(options: argparse.Namespace) -> dict[str, Any]:
    requests, model = make_requests(options.requests), (options.model, "--device", options.device)
    model += ("--threads", str(options.threads)) if options.threads else ()
    async with server(*model, "--cache-ram", str(options.cache_ram)) as client:
        answers, report = await crowd(client, requests, options.clients)
    async with server(*model, "--parallel", "1", "--cache-ram", "0") as client:
        alone = [await ask(client, request) for request in requests]
    wrong = [number for number in range(len(requests)) if answers[number] != alone[number]]
    for number in wrong[:10]:
        print(f"request {number}: {answers[number]!r}, but alone {alone[number]!r}", file=sys.stderr)
    resident = [each["resident_mib"] for each in report["memory"]]
    return {
        "clients": options.clients,
        "requests": len(requests),
        "cancelled": sum(reason is None for _, reason in answers),
        "distinct_answers": len(set(answers)),
        "wrong": len(wrong),
        "memory_growth": round(max(resident) / max(resident[: (len(resident) + 1) // 2]) - 1, 4),
        **report,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cache-ram", type=int, default=64, help="MiB; little enough to fill early in the run")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    report = asyncio.run(run(options))
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        for each in report.pop("memory"):
            print(
                "after {requests:>5} requests: {resident_mib:>7} MiB resident, {cache_mib:>6} of cache".format(**each)
            )
        print(*(f"{name.replace('_', ' ')}: {value}" for name, value in report.items()), sep="\n")
    sys.exit(bool(report["wrong"] or report["left_running"] or report["memory_growth"] > GROWTH))


if __name__ == "__main__":
    main()
