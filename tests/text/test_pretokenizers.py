import pytest

from ggjit.text import Tokenizer
from ggjit.text.pretokenizers import PRE_TOKENIZERS
from ggjit.text.splitting import Splitter

SAMPLE = "I'LL payNow it's  12345 `é`你好 नम\u0947!/\n\n\x1c😀 \n"

# The words that llama.cpp makes of SAMPLE under each name, with bars between them.
WORDS = {
    "default": ("I|'|LL| payNow| it|'|s| | |123|45| `|é|`|你好| नम|\u0947|!/|\n|\n|\x1c😀| \n"),
    "falcon": ("I|'|LL| payNow| it|'|s| | |123|45| |`|é|`|你好| नम|\u0947|!/|\n|\n|\x1c😀| \n"),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat mellum exaone4 a.x-4.0": (
        "I|'|LL| payNow| it|'s| | 12345| `|é|`|你好| नम|\u0947!/|\n|\n|\x1c😀| \n"
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (
        "I|'|LL| payNow| it|'s|  |1|2|3|4|5| `|é|`|你好| नम|\u0947!/|\n|\n|\x1c😀| \n"
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 dbrx smaug-bpe chatglm-bpe glm4 glm5": (
        "I|'LL| payNow| it|'s| | |123|45| `|é|`你好| नम|\u0947!/\n\n|\x1c😀| \n"
    ),
    "minicpm5": ("I|'LL| payNow| it|'s|  |123|45| `|é|`你好| नम|\u0947!/\n\n|\x1c😀| \n"),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo solar-open grok-2": (
        "I|'LL| payNow| it|'s| | |1|2|3|4|5| `|é|`你好| नम|\u0947!/\n\n|\x1c😀| \n"
    ),
    "qwen35": ("I|'LL| payNow| it|'s| | |1|2|3|4|5| `|é|`你好| नम\u0947|!/\n\n|\x1c😀| \n"),
    "seed-coder": ("I|'LL| payNow| it|'s| | |1|2|3|4|5| `|é|`你好| नम|\u0947!/|\n\n|\x1c😀| \n"),
    "tekken pixtral": ("I|'LL| pay|Now| it|'s| | |1|2|3|4|5| `|é|`你好| नम\u0947|!/\n\n|\x1c😀| \n"),
    "gpt-4o llama4 kanana2 minimax-m2": ("I'LL| pay|Now| it's| | |123|45| `|é|`你好| नम\u0947|!/\n\n|\x1c😀| \n"),
    "deepseek-llm": ("I|'|LL| payNow| it|'|s|  |12345| `|é|`|你好| |नम\u0947|!/|\n|\n|\x1c😀| |\n"),
    "deepseek-coder": ("I|'|LL| payNow| it|'|s|  |1|2|3|4|5| `|é|`|你好| |नम|\u0947|!/|\n|\n|\x1c😀 |\n"),
    "deepseek-v3 hunyuan-dense joyai-llm": ("I|'LL| payNow| it|'s|  |123|45| `|é|`|你好| नम\u0947|!/\n\n|\x1c|😀| \n"),
    "bloom poro-chat gpt3-finnish": ("I'LL| payNow| it's| | 12345| `é`你好| नम\u0947|!|/|\n\n|\x1c😀| \n"),
    "viking": ("I'LL| payNow| it's| | |1|2|3|4|5| `é`你好| नम\u0947|!|/|\n\n|\x1c😀| \n"),
}


def split(name, text):
    return Splitter(PRE_TOKENIZERS[name].expressions)(text)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_words_are_those_of_llama_cpp(name):
    (expected,) = (words for names, words in WORDS.items() if name in names.split())
    assert split(name, SAMPLE) == expected.split("|")


def test_case_counts_beyond_ascii():
    assert split("tekken", "ÉCOLE приветМир") == ["ÉCOLE", " привет", "Мир"]


def test_private_use_characters_are_not_letters():
    assert split("gpt-2", "a\ue000\ue001b") == ["a", "\ue000\ue001", "b"]


def test_only_some_take_a_word_whole(bpe):
    assert Tokenizer(bpe(pre="llama-bpe")).encode("abc", add_special=False) == [262]
    assert Tokenizer(bpe(pre="dbrx")).encode("abc", add_special=False) == [97, 98, 99]
