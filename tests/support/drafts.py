"""A clock for the engine that only passes move, so that the choice of drafts does not depend on the machine."""

from ggjit.engine.prefix_cache import common_prefix_length
from ggjit.engine.speculative import ScheduledRequest
from ggjit.runtime.executor import BatchEntry, Executor, Rows


def fake_clock(monkeypatch, cost=lambda executor, tokens: 1e-3):
    """Each pass takes `cost(executor, tokens)` seconds. Returns a function that reads the clock."""
    now, indices = [0.0], Executor._indices

    def charged(executor, entries):
        now[0] += cost(executor, sum(len(entry.tokens) for entry in entries))
        return indices(executor, entries)

    monkeypatch.setattr(Executor, "_indices", charged)
    monkeypatch.setattr("ggjit.engine.speculative.clock", lambda: now[0])
    return lambda: now[0]


def replay(speculator, texts, prompt_tokens, cost, most=8):
    """Has `speculator` draft for answers that are known, with no model. Returns the seconds of each pass.

    `cost(tokens, number)` is the time of the pass with that number.
    """
    requests = {_Request(text[:prompt_tokens]): text for text in texts}
    seconds = []
    while running := [request for request, text in requests.items() if len(request.tokens) < len(text)]:
        limits = {request: min(most, len(requests[request]) - len(request.tokens) - 1) for request in running}
        proposed, scheduled = speculator.propose(limits, 16 - len(running)), []
        for request in running:
            draft, rest = proposed.get(request, []), requests[request][len(request.tokens) :]
            scheduled.append(ScheduledRequest(request, BatchEntry(None, [0, *draft], 1 + len(draft)), draft, True))
            request.tokens += rest[: common_prefix_length(draft, rest) + 1]
        seconds.append(cost(sum(len(each.entry.tokens) for each in scheduled), len(seconds)))
        speculator.observe(scheduled, Rows(None, None, 0, 0), seconds[-1])
    for request in requests:
        speculator.forget(request)
    return seconds


class _Request:
    uncached_tokens = 1

    def __init__(self, tokens):
        self.tokens = tokens
