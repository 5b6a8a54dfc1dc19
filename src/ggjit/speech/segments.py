"""Cuts a window's tokens into phrases, and decides which of them stand and where the next window starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggjit.speech.activity import Activity
from ggjit.speech.decoding import Decoded, compression_ratio
from ggjit.speech.vocabulary import TICK, Vocabulary

MAX_RATIO = 2.4  # text that compresses better than this repeats itself; so does a sentence that is said twice
TRUSTED_RATIO = 4.0  # about three copies of a sentence. Further ones are heard again, in a window of their own.
FASTEST = 40  # characters in a second of sound; fast speech has 25
EDGE = 0.5  # seconds: a phrase that ends this near a window's end may have been cut by it
UNHEARD = 1.0  # seconds of sound after the last phrase that are worth a window. Less is the phrase's own end.
EXACT, ROUNDED = 0.3, 0.8  # seconds by which a timestamp may miss its gap. Whisper often rounds to whole ones.


@dataclass(frozen=True)
class Phrase:
    start: float  # in seconds, within the window
    end: float
    text: str
    tokens: list[int]
    closed: bool  # by a timestamp. Otherwise it goes on beyond what was decoded, and may have no text yet.


def split(decoded: Decoded, vocabulary: Vocabulary, length: float) -> list[Phrase]:
    tokens, zero = decoded.tokens, vocabulary.first_time
    times = [at for at, token in enumerate(tokens) if token >= zero]

    def phrase(first: int, last: int | None) -> Phrase:
        own = tokens[first : last and last + 1]
        start, end = (length if at is None else min((tokens[at] - zero) * TICK, length) for at in (first, last))
        return Phrase(start, end, vocabulary.text(own), own, last is not None)

    return list(map(phrase, times[::2], [*times[1::2], None]))


def is_loop(phrases: Sequence[Phrase], ended: bool, activity: Activity) -> bool:
    """Speech that really repeats has the sound to go with its words, and the model comes to its end."""
    hurried = any(len(each.text) > FASTEST * activity.seconds(each.start - EDGE, each.end + EDGE) for each in phrases)
    return _ratio(phrases) > MAX_RATIO and (hurried or not ended)


def settle(phrases: Sequence[Phrase], activity: Activity, length: float, full: bool) -> tuple[list[Phrase], float]:
    """The phrases to keep, and the time at which to go on. A `full` window has more audio after it."""
    kept = list(phrases)
    while len(kept) > 1 and (not kept[-1].closed or _ratio(kept) > TRUSTED_RATIO):
        kept.pop()
    if full and len(kept) > 1 and kept[-1].end > length - EDGE and activity.seconds(length - EDGE):
        kept.pop()
    done = kept[-1].end
    # A model that stops very early has heard music or noise, and would make up more words each time it went on.
    if len(kept) == len(phrases) and (activity.seconds(done) <= UNHEARD or done < length / 4):
        done = max(done, length - 2 * UNHEARD) if full and activity.seconds(length - EDGE) else length
    else:
        done = max(activity.nearest_gap(done, ROUNDED if round(done, 2) % 0.5 == 0 else EXACT), EDGE)
        kept[-1] = replace(kept[-1], end=done if done > kept[-1].start else kept[-1].end)
    heard = [each for each in kept if each.text.strip() and activity.seconds(each.start - EDGE, each.end + EDGE)]
    return [each for each in heard if each.start < each.end], done


def _ratio(phrases: Sequence[Phrase]) -> float:
    return compression_ratio("".join(each.text for each in phrases))
