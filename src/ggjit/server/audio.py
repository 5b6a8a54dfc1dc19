"""`/v1/audio/transcriptions` and `/v1/audio/translations`, which take a form with a file in it."""

from contextlib import closing
from dataclasses import asdict
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field
from starlette.responses import Response

from ggjit.server.errors import ApiError, unsupported
from ggjit.server.exchange import Answer, Events, Json
from ggjit.server.limits import too_large
from ggjit.server.schemas import Body
from ggjit.server.service import RequestContext
from ggjit.speech.transcriber import Transcription
from ggjit.speech.transcript import Transcript
from ggjit.speech.vocabulary import LANGUAGES

MAX_FIELDS, MAX_HEADER_BYTES = 64, 1 << 13
_UNSUPPORTED = ("include", "known_speaker_names", "known_speaker_references")


class AudioRequest(Body):
    model_config = ConfigDict(strict=False)  # a form has only texts
    takes_audio: ClassVar[bool] = True

    file: bytes
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    seed: Annotated[int, Field(ge=0)] = 0
    stream: bool = False

    @classmethod
    def read(cls, body: bytes, content_type: str = "") -> Self:
        fields: dict[str, str | bytes] = {}
        for name, value in read_form(body, content_type):
            if name in _UNSUPPORTED or (name == "timestamp_granularities" and value != b"segment"):
                raise unsupported(f"{name}={value.decode(errors='replace'):.60}", name)
            if name == "file" and name in fields:
                raise ApiError(400, "the form has more than one file", name)
            try:
                fields |= {name: value} if name == "file" else {name: value.decode()} if value else {}
            except UnicodeDecodeError:
                raise ApiError(400, f"{name!r:.60} is not text in UTF-8") from None
        return cls.checked(fields)


def read_form(body: bytes, content_type: str) -> list[tuple[str, bytes]]:
    """The fields of multipart/form-data. `email` reads only their headers, since it makes an object of each line."""
    kind = Message()
    kind["content-type"] = content_type
    if kind.get_content_type() != "multipart/form-data" or not (boundary := kind.get_boundary()):
        raise ApiError(400, "the body should be multipart/form-data, with the audio in a field named file")
    parts, fields = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(errors="replace"), MAX_FIELDS + 2)[1:], []
    if len(parts) > MAX_FIELDS + 1:
        raise too_large(f"the form has more than {MAX_FIELDS} fields")
    if not parts or not parts.pop().startswith(b"--"):
        raise ApiError(400, "the form is cut short: it lacks its last boundary")
    for part in parts:
        head, blank, value = part.partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head[:MAX_HEADER_BYTES].lstrip())
        if not blank or not isinstance(name := headers.get_param("name", header="content-disposition"), str):
            raise ApiError(400, "a part of the form has no name")
        fields.append((name.removesuffix("[]"), value))
    return fields


async def transcribe(task: str, ctx: RequestContext, request: AudioRequest) -> Answer:
    ctx.admit(1)
    if request.stream and request.response_format not in ("json", "text"):
        raise unsupported(f"a stream of {request.response_format}", "stream")
    temperature = request.temperature or None  # to OpenAI, 0 means that it rises as needed
    options: Json = {"task": task, "prompt": request.prompt, "temperature": temperature, "seed": request.seed}
    transcription = await ctx.work(lambda: ctx.model.transcribe(request.file, request.language, stream=True, **options))
    if request.stream:
        return _events(ctx, transcription)
    with closing(transcription):  # a window at a time, so that requests take turns
        while await ctx.compute(transcription.advance):
            pass
    return lambda: _formatted(transcription.finish(), task, request.response_format)


async def _events(ctx: RequestContext, transcription: Transcription) -> Events:
    text = ""
    with closing(transcription):
        while await ctx.compute(transcription.advance):
            for segment in transcription.take():
                text += (delta := segment.text if text else segment.text.lstrip())
                yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", "text": text}


def _formatted(result: Transcript, task: str, kind: str) -> Json | Response:
    if kind == "json":
        return {"text": result.text}
    if kind == "verbose_json":
        language = "english" if task == "translate" else LANGUAGES.get(result.language or "", result.language or "")
        segments = [{"id": number, **asdict(each)} for number, each in enumerate(result.segments)]
        return {**asdict(result), "task": task, "language": language, "segments": segments}
    text = {"text": lambda: result.text + "\n", "srt": result.srt, "vtt": result.vtt}[kind]()
    return Response(text, headers={"X-Content-Type-Options": "nosniff"}, media_type="text/plain")
