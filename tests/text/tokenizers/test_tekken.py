import base64
import json

import pytest

from ggjit.errors import FormatError
from ggjit.text import Tokenizer, tokenizer_metadata
from ggjit.text.templates.template import ChatTemplate
from ggjit.text.tokenizers.pretokenizers import TEKKEN
from ggjit.weights.file_choice import settings_files

FIRST = 30  # the id of the byte 0
PIECES = [b"bc", b"ab", b"abc", b"\xe2\x82", b"xyz", b"ca"]  # the last is past the vocabulary's size
BC, AB, ABC, EURO_START, XYZ, SIZE = range(FIRST + 256, FIRST + 262)


def metadata(folder, pieces=PIECES, size=SIZE, **more):
    vocab = [{"token_bytes": base64.b64encode(x).decode()} for x in [*(bytes([n]) for n in range(256)), *pieces]]
    config = {"pattern": TEKKEN, "default_vocab_size": size, "default_num_special_tokens": FIRST, "version": "v7"}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, **more}))
    return tokenizer_metadata(folder, SIZE)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("abcab", [ABC, AB]),
        ("xyz", [XYZ]),  # a whole word needs no merges
        ("ca", [FIRST + ord("c"), FIRST + ord("a")]),
        ("\u20ac", [EURO_START, FIRST + 0xAC]),
    ],
)
def test_the_lowest_id_merges_first(tmp_path, text, ids):
    tokenizer = Tokenizer(metadata(tmp_path))
    assert tokenizer.encode(text) == [1, *ids]
    assert tokenizer.decode(ids) == text


def test_special_tokens_are_the_files_or_else_the_older_ones(tmp_path):
    older = metadata(tmp_path)
    assert (Tokenizer(older).stop_tokens, older["tokenizer.ggml.pre"]) == ({2}, "tekken")
    assert older["tokenizer.ggml.tokens"][19:21] == ["[TOOL_CONTENT]", "<SPECIAL_20>"]
    listed = [{"rank": n, "token_str": x} for n, x in enumerate(["<unk>", "<s>", "</s>", "<pad>", "[THINK]"])]
    assert metadata(tmp_path, special_tokens=listed)["tokenizer.ggml.tokens"][4:6] == ["[THINK]", "<SPECIAL_5>"]


def test_a_chat_has_mistrals_turns(tmp_path):
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    text = ChatTemplate(metadata(tmp_path)["tokenizer.chat_template"]).render(turns, bos_token="<s>", eos_token="</s>")
    assert text == "<s>[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]u[/INST]a</s>[INST]u[/INST]"


@pytest.mark.parametrize("change", [{"size": 1 << 40}, {"size": "many"}, {"pieces": [b"a" * 257]}, {"vocab": []}])
def test_a_malformed_file_is_refused(tmp_path, change):
    with pytest.raises(FormatError):
        metadata(tmp_path, **change)


def test_it_is_downloaded_only_where_it_is_read():
    assert "tekken.json" in settings_files(["config.json", "tekken.json"])
    assert "tekken.json" not in settings_files(["config.json", "tekken.json", "tokenizer.json"])
