import random

import pytest
import tokenizers

from ggjit.text import Tokenizer
from ggjit.text.tokenizers.pretokenizers import PRE_TOKENIZERS
from ggjit.text.tokenizers.splitter import Splitter

SAMPLE = "I'LL payNow it's  12345 `é`你好 नम\u0947!/\n\n\x1c😀 \n"

# The words that llama.cpp makes of SAMPLE under each name, with bars between them.
WORDS = {
    "default": ("I|'|LL| payNow| it|'|s| | |123|45| `|é|`|你好| नम|\u0947|!/|\n|\n|\x1c😀| \n"),
    "falcon": ("I|'|LL| payNow| it|'|s| | |123|45| |`|é|`|你好| नम|\u0947|!/|\n|\n|\x1c😀| \n"),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat mellum exaone4 a.x-4.0 modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": (
        "I|'|LL| payNow| it|'s| | 12345| `|é|`|你好| नम|\u0947!/|\n|\n|\x1c😀| \n"
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (
        "I|'|LL| payNow| it|'s|  |1|2|3|4|5| `|é|`|你好| नम|\u0947!/|\n|\n|\x1c😀| \n"
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 dbrx smaug-bpe chatglm-bpe glm4 glm5 "
    "jais-2 jina-v5-nano": ("I|'LL| payNow| it|'s| | |123|45| `|é|`你好| नम|\u0947!/\n\n|\x1c😀| \n"),
    "minicpm5": ("I|'LL| payNow| it|'s|  |123|45| `|é|`你好| नम|\u0947!/\n\n|\x1c😀| \n"),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo solar-open grok-2 f2llmv2 domyn-edge bailingmoe "
    "bailingmoe2 llada-moe": ("I|'LL| payNow| it|'s| | |1|2|3|4|5| `|é|`你好| नम|\u0947!/\n\n|\x1c😀| \n"),
    "qwen35": ("I|'LL| payNow| it|'s| | |1|2|3|4|5| `|é|`你好| नम\u0947|!/\n\n|\x1c😀| \n"),
    "seed-coder": ("I|'LL| payNow| it|'s| | |1|2|3|4|5| `|é|`你好| नम|\u0947!/|\n\n|\x1c😀| \n"),
    "tekken pixtral nemotron-3.5-embed": ("I|'LL| pay|Now| it|'s| | |1|2|3|4|5| `|é|`你好| नम\u0947|!/\n\n|\x1c😀| \n"),
    "gpt-4o llama4 kanana2 minimax-m2 talkie inkling2 granite-embed-multi-97m": (
        "I'LL| pay|Now| it's| | |123|45| `|é|`你好| नम\u0947|!/\n\n|\x1c😀| \n"
    ),
    "deepseek-llm": ("I|'|LL| payNow| it|'|s|  |12345| `|é|`|你好| |नम\u0947|!/|\n|\n|\x1c😀| |\n"),
    "deepseek-coder": ("I|'|LL| payNow| it|'|s|  |1|2|3|4|5| `|é|`|你好| |नम|\u0947|!/|\n|\n|\x1c😀 |\n"),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": (
        "I|'LL| payNow| it|'s|  |123|45| `|é|`|你好| नम\u0947|!/\n\n|\x1c|😀| \n"
    ),
    "bloom poro-chat gpt3-finnish": ("I'LL| payNow| it's| | 12345| `é`你好| नम\u0947|!|/|\n\n|\x1c😀| \n"),
    "viking": ("I'LL| payNow| it's| | |1|2|3|4|5| `é`你好| नम\u0947|!|/|\n\n|\x1c😀| \n"),
    "chameleon": "I|'|LL| payNow| it|'|s|  |1|2|3|4|5| |`|é|`|你好| नम|\u0947|!|/|\n|\n|\x1c😀| |\n",
    "exaone-moe": "I|'LL| payNow it|'s| | |1|2|3|4|5| `|é|`你好 नम\u0947|!/\n|\n|\x1c😀| \n",
    "superbpe": "I'LL payNow it's  |12|345| `é`你好 नम\u0947!/\n\n\x1c😀 \n",
}
# As Moonshot's tokenization_kimi.py has it.
KIMI = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split(name, text):
    return Splitter([{"type": "Split", "pattern": {"Regex": it}} for it in PRE_TOKENIZERS[name].expressions])(text)


@pytest.mark.parametrize("name", " ".join(WORDS).split())
def test_words_are_those_of_llama_cpp(name):
    (expected,) = (words for names, words in WORDS.items() if name in names.split())
    assert split(name, SAMPLE) == expected.split("|")


def test_each_row_cuts_as_the_tokenizers_package_does():
    rng = random.Random(0)
    pieces = [*SAMPLE, "1234567", "'s", " " * 7, " " * 600, "\r\n", "한", "あ", "\u200c", "々", "_", "\u0663"]
    texts = ["".join(rng.choices(pieces, k=12)) for _ in range(40)]
    for row, name in {row: name for name, row in PRE_TOKENIZERS.items()}.items():
        published = [KIMI] if name == "kimi-k2" else row.expressions
        steps = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(it), "isolated") for it in published]
        reference = tokenizers.pre_tokenizers.Sequence(steps)
        ours = Splitter([{"type": "Split", "pattern": {"Regex": it}} for it in row.expressions])
        for text in texts:
            assert ours(text) == [word for word, _ in reference.pre_tokenize_str(text)], (name, text)


def test_kimi_without_merges_ranks_by_id(bpe):
    assert Tokenizer(bpe(pre="kimi-k2", merges=None)).encode("hell hello") == [258, 260]


@pytest.mark.parametrize(
    ("keys", "text", "tokens"),
    [
        ({"pre": "sarvam-moe"}, "ab a\n\n", ["ab", "▁a", "\n", "\n"]),
        ({"pre": "domyn-small", "metaspace.prepend_scheme": "first"}, "a<s>a", ["▁a", "<s>", "a"]),
        ({"pre": "granite-embed-multi-311m", "add_bos_token": False}, "a\n\n", ["<s>", "a", "\n\n"]),
        ({"pre": "mmbert"}, "a\n\na  a <mask>", ["▁a", "\n\n", "▁a", "▁", "▁a", "<mask>"]),
        ({"pre": "soprano"}, "AB \n?", ["ab", " ", "<unk>"]),
        ({"model": "whitespace", "pre": "whitespace"}, "a \nb", ["a", "b"]),
    ],
)
def test_names_whose_tokens_are_characters(bpe, keys, text, tokens):
    texts = ["<unk>", "<s>", "<mask>", "a", "b", "ab", "▁", "▁a", "▁▁", "\n", "\n\n", " "]
    table = {"tokens": texts, "token_type": [2, 3, 3] + [1] * 9, "merges": ["▁ ▁", "a b", "▁ a"]}
    tokenizer = Tokenizer(bpe(**table, bos_token_id=1, unknown_token_id=0, **keys))
    assert [texts[token] for token in tokenizer.encode(text, parse_special=True)] == tokens


def test_case_counts_beyond_ascii():
    assert split("tekken", "ÉCOLE приветМир") == ["ÉCOLE", " привет", "Мир"]


def test_private_use_characters_are_not_letters():
    assert split("gpt-2", "a\ue000\ue001b") == ["a", "\ue000\ue001", "b"]


def test_only_some_take_a_word_whole(bpe):
    assert Tokenizer(bpe(pre="llama-bpe")).encode("abc", add_special=False) == [262]
    assert Tokenizer(bpe(pre="dbrx")).encode("abc", add_special=False) == [97, 98, 99]
