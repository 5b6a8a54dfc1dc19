"""The rules for timestamps, seeking, fallback and silence, with dictated logits."""

from functools import partial

import numpy as np
import pytest
from support import whisper
from support.whisper import ID, RATE, VOCAB, ZERO, ids_of, sound

import ggjit as gg
from ggjit.speech.decoding import apply_timestamp_rules

OPENING = [ID["startoftranscript"], ID["de"], ID["transcribe"]]
PHRASE = " Round and round it goes."


@pytest.fixture
def dictate(monkeypatch):
    return partial(whisper.dictate, monkeypatch)


def timed(result):
    return [(each.start, each.end, each.text) for each in result.segments]


@pytest.mark.parametrize(
    ("script", "text", "end", "times"),
    [
        ("", False, False, range(51)),
        ("<1>", True, True, []),
        ("<1>a", True, True, range(51, 1501)),
        ("<1>a<2>", False, True, range(100, 1501)),
        ("<1>a<2><2>", True, True, []),
    ],
)
def test_what_may_follow(listener, script, text, end, times):
    logits = np.where(np.arange(VOCAB) < ZERO, 9, 0).astype(np.float32)
    total = apply_timestamp_rules(logits, ids_of(script), listener._transcriber.vocabulary)
    allowed = np.isfinite(logits)
    assert (allowed[97], allowed[ID["endoftext"]], np.flatnonzero(allowed[ZERO:]).tolist()) == (text, end, list(times))
    assert total == pytest.approx(np.log(np.exp(logits).sum()))


def test_times_that_together_outweigh_each_word_win(listener):
    logits = np.where(np.arange(VOCAB) < ZERO, 5, 0).astype(np.float32)
    apply_timestamp_rules(logits, ids_of("<0>a"), listener._transcriber.vocabulary)
    assert logits.argmax() > ZERO


def test_suppressed_tokens(listener, dictate):
    dictate("<0>a#b<2>")
    assert "#" not in listener.transcribe(sound(2), temperature=0).text


@pytest.mark.parametrize("first", ["<0> A.<20><20>", "<0> A.<20><21> B", "<0> A.<20><21> B.<29.9>", "<0> A.<20>"])
def test_what_a_window_cuts_or_leaves_out_is_heard_in_the_next(listener, dictate, first):
    prompts = dictate(first, "<1> Bé.<15>")
    result = listener.transcribe(sound(35), prompt="<|0.00|>")
    assert timed(result) == [(0, 20, " A."), (21, 35, " Bé.")]
    assert (result.text, result.language, result.duration) == ("A. Bé.", "de", 35)
    given = [ID["startofprev"], *b" <|0.00|>"]
    assert prompts == [given + OPENING, given + ids_of("<0> A.<20>") + OPENING]


def test_a_timestamp_within_a_word_moves_to_the_gap_before_it(listener, dictate):
    samples = np.sin(np.arange(35 * RATE) / 3) * np.where(np.arange(35 * RATE) % (2 * RATE) < 1.4 * RATE, 0.5, 0.01)
    dictate("<0> A.<20.5><20.5>", "<0> B.<15>")
    assert [time for each in timed(listener.transcribe(samples)) for time in each[:2]][1:3] == pytest.approx(
        [19.85] * 2, abs=0.11
    )


def test_a_model_that_stops_early_in_music_is_not_asked_again(listener, dictate):
    dictate("<0> Music<2>")
    assert listener.transcribe(sound(20)).text == "Music"


def test_a_phrase_s_times_leave_out_the_pauses_beside_it(listener, dictate):
    dictate("<0> A.<5><5> B.<10>")
    result = listener.transcribe(np.concatenate([sound(2), np.zeros(6 * RATE), sound(2)]))
    assert [time for each in timed(result) for time in each[:2]] == pytest.approx([0, 2.3, 7.7, 10], abs=0.11)


@pytest.mark.parametrize("hum", [0, 0.02])
def test_a_window_ends_at_a_long_pause(listener, dictate, hum):
    dictate("<0> A.<17>", "<0.3> B.<9>")
    samples = np.concatenate([sound(17), np.zeros(8 * RATE), sound(9)])
    result = listener.transcribe(samples + hum * np.sin(np.arange(len(samples)) / 17))
    assert [each.start for each in result.segments] == pytest.approx([0, 25], abs=0.11)


def test_text_before_a_long_pause_is_no_prompt_but_the_caller_s_is(listener, dictate):
    prompts = dictate("<0.3> A.<17>", "<0.3> B.<9>")
    listener.transcribe(np.concatenate([np.zeros(9 * RATE), sound(17), np.zeros(8 * RATE), sound(9)]), "en", prompt="x")
    assert [ID["startofprev"] in each for each in prompts] == [True, False]


def test_options(listener, dictate):
    prompts = dictate("<0> A.<20><20>", "<0> B.<15>")
    options = {"task": "translate", "prompt": "x" * 999, "condition_on_previous_text": False}
    assert listener.transcribe(sound(35), "English", **options).language == "en"
    opening = [ID["startoftranscript"], ID["en"], ID["translate"]]
    assert prompts == [[ID["startofprev"], *b"x" * 223, *opening], opening]


@pytest.mark.parametrize(
    "options",
    [{"language": "fr"}, {"language": 3}, {"task": "sing"}, {"temperature": -1}, {"temperature": []}, {"prompt": 1}],
)
def test_bad_options(listener, options):
    with pytest.raises(gg.ArgumentError, match=next(iter(options))):
        listener.transcribe(sound(1), **options)


def test_an_english_only_model_is_told_no_language(whisper_folder, monkeypatch):
    monkeypatch.setattr("ggjit.speech.vocabulary.ENGLISH_ONLY", VOCAB)
    model = gg.load(whisper_folder, device="cpu", threads=1)
    assert model._transcriber.vocabulary.opening("en", "transcribe") == [ID["startoftranscript"]]
    assert model.transcribe(sound(1), stream=True).language == "en"
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(gg.ArgumentError, match="only English"):
            model.transcribe(sound(1), **options)


@pytest.mark.parametrize("loop", [f"<0>{PHRASE * 20}", f"<0>{PHRASE * 8}<2>"], ids=["endless", "hurried"])
def test_a_loop_raises_the_temperature(listener, dictate, loop):
    dictate(loop, loop, "<0> A.<9>")
    assert [(each.text, each.temperature) for each in listener.transcribe(sound(9)).segments] == [(" A.", 0.4)]


def test_unlikely_text_tries_every_temperature(listener, dictate):
    prompts = dictate(*["<0> Hard to hear.<2>" + " " * 224] * 3, lead=4)
    listener.transcribe(sound(1), temperature=[0, 0.01, 0.02])
    assert len(prompts) == 3


def test_speech_that_repeats_is_kept_and_many_copies_are_heard_again(listener, dictate):
    def copies(count):
        return "".join(f"<{3 * n}>{PHRASE}<{3 * n + 3}>" for n in range(count))

    prompts = dictate(copies(8), copies(3))
    result = listener.transcribe(sound(24))
    assert timed(result) == [(3 * n, 3 * n + 3, PHRASE) for n in range(8)]
    assert prompts == [OPENING, OPENING]


@pytest.mark.parametrize(("level", "lead", "text"), [(1, 30, "Hard to hear."), (1, 4, ""), (0.003, 30, "")])
def test_no_speech_is_believed_if_the_text_is_unlikely_or_the_sound_faint(listener, dictate, level, lead, text):
    dictate("<0> Hard to hear.<2>", no_speech=True, lead=lead)
    assert listener.transcribe(sound(2) * level).text == text


@pytest.mark.parametrize("level", [0, 1e-4, 1e-2])
def test_silence_and_steady_noise_never_reach_the_model(listener, dictate, level):
    prompts = dictate()
    result = listener.transcribe(
        np.random.default_rng(0).normal(0, level, 65 * RATE) * (np.arange(65 * RATE) > 5 * RATE)
    )
    assert (result.text, result.segments, result.language, result.duration, prompts) == ("", [], None, 65, [])


def test_times_count_the_silence_and_words_within_it_are_dropped(listener, dictate):
    dictate("<0.3> A.<2.3><5> Thank you.<7>")
    ((start, end, text),) = timed(listener.transcribe(np.pad(sound(2), (70 * RATE, 9 * RATE))))
    assert (start, end, text) == (pytest.approx(70, abs=0.11), pytest.approx(72, abs=0.11), " A.")


def test_subtitles(listener, dictate):
    dictate("<0> a\n\n--> <b>&<1.5><1.5> c<2>")
    result = listener.transcribe(sound(2))
    assert result.srt() == "1\n00:00:00,000 --> 00:00:01,500\na → <b>&\n\n2\n00:00:01,500 --> 00:00:02,000\nc\n\n"
    assert result.vtt().startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na --&gt; &lt;b&gt;&amp;\n\n00:00:01.500")
