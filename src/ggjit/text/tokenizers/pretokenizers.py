"""llama.cpp's pre-tokenizers, under the names that `tokenizer.ggml.pre` gives them.

Expressions are spelt as in the models' own tokenizer.json, so that a checkpoint can be given its name for llama.cpp.
"""

from dataclasses import dataclass

from ggjit.errors import UnsupportedError


@dataclass(frozen=True)
class PreTokenizer:
    expressions: tuple[str, ...]  # each splits the words from the one before
    ignore_merges: bool = False  # a word that is itself a token is taken as it is, whatever the merges would make
    add_bos: bool = False  # where the file does not say
    byte_level: bool = True  # otherwise tokens are made of characters


DIGIT = r"\p{N}"
DIGITS = r"\p{N}+"
PUNCTUATION = r"[\p{P}$+<=>^~|`]+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_THREE_DIGITS = "[0-9][0-9][0-9]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _plain_words(number: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", number, _SIGNS + r"[\r\n]*", _SPACES])


def _cased(suffix: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _cased_words(number: str, suffix: str = "") -> str:
    return "|".join([_cased(suffix), number, _SIGNS + r"[\r\n/]*", _SPACES])


_UP_TO_THREE = r"\p{N}{1,3}"
# Groups of three from the right. Only the first looks ahead, which keeps the time linear.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"
_AYA_DIGITS = r"\d{1,3}(?=(?:\d{3})*\b)"
_TEKKEN_NUM3 = _cased_words(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}")
_LINES = r"[^\n]+|[\n]+"
_ENDING = _CONTRACTION + "?"
TEKKEN = _cased_words(DIGIT)
_GPT4O = _cased_words(_UP_TO_THREE, _ENDING)
_QWEN2 = _plain_words(DIGIT)
_LLAMA3 = _plain_words(_UP_TO_THREE)
_QWEN35 = "|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_SEED = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES])
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    DIGITS,
)
_CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"""
)
_DEEPSEEK_V3 = _DEEPSEEK_WORDS + r"[\r\n]*|" + _SPACES

_NOT_HAN = r"&&[^\p{Han}]]"
_KIMI_WORDS = _cased(_ENDING, _UPPER[:-1] + _NOT_HAN, _LOWER[:-1] + _NOT_HAN)
_KIMI = "|".join([r"[\p{Han}]+", _KIMI_WORDS, _UP_TO_THREE, _SIGNS + r"[\r\n]*", _SPACES])
_JAIS2 = _LLAMA3.removesuffix(r"\s+(?!\S)|\s+") + "|".join(
    [*(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")), r"\s{1}"]
)
_BAILING = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
_EXAONE_MOE = (
    rf"{_CONTRACTION}|{_LEAD}" r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}|" rf"{_SIGNS}[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)
_FLINT = "|".join([_cased(_ENDING), r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES])
_HORIZON = _LLAMA3.replace(r"?\p{L}+", r"?(?:\p{L}|\p{M}|\u200C|\u200D)+")
_YOUTU = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    "\ufe30-\ufe4f]+|[\u3105-\u312f]+|" + _CJK
)
_AFMOE = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_CHAMELEON = (
    "<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2,
)  # fmt: skip

# Names that share a row split text alike; the first is the one written for a checkpoint.
_TABLE = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, _THREE_DIGITS)),
    "falcon": PreTokenizer((PUNCTUATION, GPT2, _THREE_DIGITS)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat mellum exaone4 a.x-4.0 modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((DIGIT, GPT2)),
    "chameleon": PreTokenizer(_CHAMELEON, add_bos=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "jais-2": PreTokenizer((_JAIS2,)),
    "k2-horizon": PreTokenizer((_HORIZON,)),
    "minicpm5": PreTokenizer((_UP_TO_THREE, _plain_words(DIGITS)), ignore_merges=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo solar-open grok-2 f2llmv2 domyn-edge": PreTokenizer(
        (_QWEN2,)
    ),
    "qwen35": PreTokenizer((_QWEN35,)),
    "laguna": PreTokenizer((_LINES, _QWEN2)),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(_CONTRACTION + "|"),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_BAILING,)),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "seed-coder": PreTokenizer((_SEED,)),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer((TEKKEN,), ignore_merges=True, add_bos=True),
    "tekken-num3": PreTokenizer((_TEKKEN_NUM3,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": PreTokenizer((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), ignore_merges=True),
    "tiny_aya cohere2moe": PreTokenizer((_AYA_DIGITS, _GPT4O)),
    "youtu": PreTokenizer((_YOUTU, _cased_words(DIGIT, _ENDING)), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "flint": PreTokenizer((_UP_TO_THREE, _CJK, _FLINT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_UP_TO_THREE, _CJK, _DEEPSEEK_V3)),
    "spark2_5": PreTokenizer((_UP_TO_THREE, _CJK, _DEEPSEEK_WORDS + r"|[\r\n]|\s+(?!\S)|\s+", DIGIT)),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE, _DEEPSEEK_V3)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, DIGIT)),
    "superbpe": PreTokenizer((_THOUSANDS,)),
    "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": PreTokenizer((_LINES,), byte_level=False),
    "mmbert": PreTokenizer((_LINES,), byte_level=False),
    "soprano": PreTokenizer((DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"), byte_level=False),
    "whitespace": PreTokenizer((r"\S+",), byte_level=False),
}
PRE_TOKENIZERS = {name: row for names, row in _TABLE.items() for name in names.split()}

# Each expression above, in a form that takes linear time. As published, these scan a run of white space or digits
# again from each of its characters.
LINEAR = {expression: expression for row in _TABLE.values() for expression in row.expressions} | {
    r"\s+$": r"(?<!\s)\s+$",
    _AYA_DIGITS: r"(?<!\d)\d{1,3}(?=(?:\d{3})*+\b)|\G(?<=\d)\d{3}",
    _TEKKEN_NUM3: _cased_words(_THOUSANDS),
    _JAIS2: _JAIS2.replace(r"|\s*[", r"|(?<![^\S\r\n])\s*["),
}

# The names that llama.cpp's converter gives to some tokenizer.json files, whose rows differ in digits or flags.
_OTHER_SPELLINGS: dict[tuple[str, ...], str] = {
    (_GPT4O,): "gpt-4o",
    (PUNCTUATION, GPT2, DIGITS, _THREE_DIGITS): "falcon",
    (*_DEEPSEEK_LLM[:-1], DIGIT): "deepseek-llm",
}


def find_pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        import difflib

        nearest = ", ".join(difflib.get_close_matches(name[:80], PRE_TOKENIZERS, cutoff=0))
        raise UnsupportedError(
            f"unknown pre-tokenizer {name!r:.80} in tokenizer.ggml.pre; ggjit has {nearest} and more"
        )
    return PRE_TOKENIZERS[name]


def name_pre_tokenizer(expressions: tuple[str, ...], ignore_merges: bool) -> str | None:
    """The name of the row that splits text with `expressions`, if there is one."""
    names = [name for name, row in PRE_TOKENIZERS.items() if row.expressions == expressions and row.byte_level]
    alike = [name for name in names if PRE_TOKENIZERS[name].ignore_merges == ignore_merges]
    return _OTHER_SPELLINGS.get(expressions) or next(iter(alike or names), None)
