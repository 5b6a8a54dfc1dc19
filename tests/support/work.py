"""Measures work as the number of Python lines executed, which, unlike time, is the same on every machine."""

import sys


def count_lines(function, *args, limit=float("inf"), **kwargs):
    """Calls `function`, and returns its result and the lines that it ran on this thread. Fails once past `limit`."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        assert lines <= limit, f"more than {limit:,} lines of Python were executed"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        result = function(*args, **kwargs)
    finally:
        sys.settrace(previous)
    assert lines <= limit  # in case the function caught the first failure
    return result, lines


def within_lines(limit, function, *args, **kwargs):
    """The result of `function`, which must run at most `limit` lines. Work in native code is not counted."""
    return count_lines(function, *args, limit=limit, **kwargs)[0]
