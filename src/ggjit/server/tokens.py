"""`/tokenize` and `/detokenize`, in llama.cpp's shapes."""

from ggjit.server.exchange import Answer, Json
from ggjit.server.schemas import DetokenizeRequest, TokenizeRequest
from ggjit.server.service import RequestContext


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
