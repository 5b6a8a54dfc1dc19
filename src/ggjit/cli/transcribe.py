"""`ggjit transcribe`."""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Annotated

from typer import Argument, BadParameter

from ggjit.cli.loading import ModelOptions
from ggjit.cli.options import Json, option
from ggjit.cli.output import print_json, print_text
from ggjit.speech.audio import Audio
from ggjit.speech.transcriber import Transcription
from ggjit.speech.transcript import Segment, Transcript, subtitles
from ggjit.system import progress

FORMATS = ("text", "srt", "vtt", "json")


def transcribe(
    loading: ModelOptions,
    file: Annotated[
        str | None, Argument(metavar="FILE", help="WAV, MP3, M4A, FLAC, Ogg or WebM; - is stdin.", show_default=False)
    ] = None,
    language: Annotated[str, option("--language -l CODE", "The spoken language, such as de.")] = "auto",
    translate: Annotated[bool, option("--translate -tr", "Write English, whatever is spoken.")] = False,
    prompt: Annotated[
        str | None, option("--prompt -p TEXT", "Text that seems to come before, with names as they are spelt.")
    ] = None,
    temperature: Annotated[
        float | None, option("--temp --temperature N", "One temperature; by default it rises from 0 as needed.")
    ] = None,
    kind: Annotated[str, option("--format FORMAT", f"One of {', '.join(FORMATS)}.")] = "text",
    as_json: Json = False,
) -> None:
    """Write down the speech in a recording, with Whisper."""
    if file is None and (loading.path or loading.repo):  # the one argument is not the model
        file, loading = loading.model, replace(loading, model=None)
    if file is None:
        raise BadParameter("give a model and then a recording, as in `ggjit transcribe openai/whisper-base talk.mp3`")
    if (kind := "json" if as_json else kind.lower()) not in FORMATS:
        raise BadParameter(f"--format takes {', '.join(FORMATS)}, not {kind!r}")
    if file != "-" and os.path.isfile(file) == os.path.exists(file):  # no pipe. A typo should not cost a download.
        Audio(file).close()
    with loading.load() as model:
        source, task = sys.stdin.buffer if file == "-" else file, "translate" if translate else "transcribe"
        work = model.transcribe(source, language, task=task, prompt=prompt, temperature=temperature, stream=True)
        segments = _with_progress(work)
        if kind == "json":
            print_json(asdict(Transcript.of(list(segments), work.language, work.seconds)))
        elif kind == "text":
            for segment in segments:
                print_text(segment.text.strip() + "\n")
        else:
            for cue in subtitles(segments, kind == "vtt"):
                print_text(cue)


def _with_progress(work: Transcription) -> Iterator[Segment]:
    """The bar is taken down while segments are printed, since they may go to the same terminal."""
    if not progress.visible():
        yield from work
        return
    with progress.new_bar() as bar:
        task = bar.add_task("Transcribing", total=work.duration)
        while work.advance():
            bar.update(task, completed=work.seconds)
            bar.stop()
            yield from work.take()
            bar.start()
