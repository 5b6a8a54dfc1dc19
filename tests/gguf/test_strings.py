import random
import struct

import pytest
from support import raw_gguf

import ggjit as gg


def packed(texts):
    array = struct.pack("<IQ", 8, len(texts)) + b"".join(struct.pack("<Q", len(text)) + text for text in texts)
    return raw_gguf.pack([raw_gguf.key(b"texts", 9, array), raw_gguf.key(b"after", 8, raw_gguf.string(b"end"))])


@pytest.mark.parametrize("rarity", [3, 300, 30_000])
def test_a_long_array_of_strings_is_read_exactly(tmp_path, rarity):
    odd = [b"", b"\0", b"a\0", b"\1" + b"\0" * 7 + b"x", b"x" * 255, b"x" * 256, b"y" * 70_000, b"\xe2\x82", b"\xac"]
    usual, draw = [b"a", "é€".encode(), b"\1", b"\xff", b"two words"], random.Random(rarity)
    texts = [draw.choice(usual if draw.randrange(rarity) else odd) for _ in range(min(20 * rarity, 20_000) + 900)]
    (tmp_path / "x.gguf").write_bytes(packed(texts))
    expected = [text.decode("utf-8", "surrogateescape") for text in texts]
    assert gg.GGUF(tmp_path / "x.gguf").metadata == {"texts": expected, "after": "end"}


@pytest.mark.parametrize("size", [2**26 + 1, 2**63, 2**64 - 8])
def test_a_length_past_the_limit_among_them_is_refused(tmp_path, size):
    content = packed([b""] * 700 + [b"odd"] + [b""] * 700).replace(raw_gguf.string(b"odd"), struct.pack("<Q", size))
    with (tmp_path / "x.gguf").open("wb") as file:
        file.write(content)
        file.truncate(2**26 + 2**20)
    with pytest.raises(gg.FormatError, match=f"claims {size:,} bytes of text"):
        gg.GGUF(tmp_path / "x.gguf")


@pytest.mark.parametrize("kept", [60, 5000, 5003, 5011])
def test_one_that_is_cut_off_is_refused(tmp_path, kept):
    (tmp_path / "x.gguf").write_bytes(packed([b"token"] * 1000)[:kept])
    with pytest.raises(gg.FormatError, match="cut off"):
        gg.GGUF(tmp_path / "x.gguf")
