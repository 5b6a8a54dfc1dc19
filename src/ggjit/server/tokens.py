"""`/tokenize` and `/detokenize`, in llama.cpp's shapes."""

from typing import Self

from pydantic import model_validator

from ggjit.server import limits
from ggjit.server.errors import ApiError
from ggjit.server.exchange import Answer, Json
from ggjit.server.schemas import Body, Items
from ggjit.server.service import RequestContext


class TokenizeRequest(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.with_pieces and (size := len(self.content.encode())) > limits.MAX_PIECES_BYTES:
            raise ApiError(
                400, f"content has {size} bytes, but with_pieces takes up to {limits.MAX_PIECES_BYTES}", "content"
            )
        return self


class DetokenizeRequest(Body):
    tokens: Items[int]


async def tokenize(ctx: RequestContext, request: TokenizeRequest) -> Answer:
    def answer() -> Json:
        tokenizer = ctx.model.tokenizer
        ids = tokenizer.encode(request.content, request.add_special, request.parse_special)
        if not request.with_pieces:
            return {"tokens": ids}
        return {"tokens": [{"id": token, "piece": _text_or_bytes(tokenizer.piece(token))} for token in ids]}

    return answer


async def detokenize(ctx: RequestContext, request: DetokenizeRequest) -> Answer:
    return lambda: {"content": ctx.model.tokenizer.decode(request.tokens, special=True)}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
