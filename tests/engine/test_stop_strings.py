import random

from support.work import within_lines

from ggjit.engine.stop_strings import StopFilter


def test_it_passes_on_all_that_can_no_longer_be_a_stop():
    pick = random.Random(0)

    def word(shortest, longest):
        return "".join(pick.choices("abé", k=pick.randint(shortest, longest)))

    for _ in range(1000):
        stops, text, passed = [word(2, 7) for _ in range(pick.randint(0, 5))], "", ""
        stop_filter = StopFilter(stops)
        while len(text) < 30 and not stop_filter.stopped:
            text += (piece := word(0, 4))
            passed += stop_filter.push(piece)
            found = [text.index(stop) for stop in stops if stop in text]
            begun = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)]
            assert (stop_filter.stopped, passed) == (bool(found), text[: min(found or begun, default=None)])
            assert stop_filter.held == ("" if found else text[len(passed) :])


def test_many_stops_and_a_long_one():
    long = "".join(map(str, range(3000)))
    stop_filter = StopFilter([long + "x" * 1_000_000, *(f"<{number}>" for number in range(50_000))])
    assert "".join(map(stop_filter.push, long + "<50000> <49999>")) == long + "<50000> "
    assert stop_filter.stopped


def test_text_that_keeps_nearly_matching_a_long_stop():
    passed = map(StopFilter(["a" * 10_000 + "b", "ac"]).push, ["aaaa"] * 5_000 + ["b"])
    assert within_lines(1_000_000, "".join, passed) == "a" * 10_000  # trying every held place is quadratic
