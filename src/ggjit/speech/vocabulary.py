"""Whisper's control tokens and languages."""

from collections.abc import Iterable, Mapping
from typing import Any

from ggjit.errors import ArgumentError, FormatError
from ggjit.text import Tokenizer
from ggjit.text.tokenizers.vocabulary import read_list
from ggjit.weights.generation_config import SUPPRESSED

TIMESTAMPS, TICK = 1501, 0.02  # the tokens for times from 0 to 30 s, and the seconds between them
ENGLISH_ONLY = 51864  # the size of the .en models' vocabulary, which has languages and tasks that they never learned
_NAMES = """af afrikaans,am amharic,ar arabic,as assamese,az azerbaijani,ba bashkir,be belarusian,bg bulgarian,
bn bengali,bo tibetan,br breton,bs bosnian,ca catalan,cs czech,cy welsh,da danish,de german,el greek,en english,
es spanish,et estonian,eu basque,fa persian,fi finnish,fo faroese,fr french,gl galician,gu gujarati,ha hausa,
haw hawaiian,he hebrew,hi hindi,hr croatian,ht haitian creole,hu hungarian,hy armenian,id indonesian,is icelandic,
it italian,ja japanese,jw javanese,ka georgian,kk kazakh,km khmer,kn kannada,ko korean,la latin,lb luxembourgish,
ln lingala,lo lao,lt lithuanian,lv latvian,mg malagasy,mi maori,mk macedonian,ml malayalam,mn mongolian,mr marathi,
ms malay,mt maltese,my myanmar,ne nepali,nl dutch,nn nynorsk,no norwegian,oc occitan,pa punjabi,pl polish,ps pashto,
pt portuguese,ro romanian,ru russian,sa sanskrit,sd sindhi,si sinhala,sk slovak,sl slovenian,sn shona,so somali,
sq albanian,sr serbian,su sundanese,sv swedish,sw swahili,ta tamil,te telugu,tg tajik,th thai,tk turkmen,tl tagalog,
tr turkish,tt tatar,uk ukrainian,ur urdu,uz uzbek,vi vietnamese,yi yiddish,yo yoruba,yue cantonese,zh chinese"""
LANGUAGES = dict(each.strip().split(" ", 1) for each in _NAMES.split(","))
_CODES = {name: code for code, name in LANGUAGES.items()} | {"jv": "jw", "nb": "no"}  # and ISO's, where it differs


class Vocabulary:
    """Text tokens come first, then `end` and the other control tokens, and the timestamps from `first_time` on."""

    def __init__(self, tokenizer: Tokenizer, metadata: Mapping[str, Any], size: int) -> None:
        self.tokenizer, names = tokenizer, metadata["tokenizer.ggml.tokens"]
        ids = {name[2:-2]: token for token, name in enumerate(names) if name.startswith("<|") and token < size}
        needed = "endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "notimestamps"
        if missing := [name for name in needed if name not in ids]:
            raise FormatError(f"the model's tokenizer lacks <|{missing[0]}|>, so it is not Whisper's")
        self.end, self.start, self.previous = ids["endoftext"], ids["startoftranscript"], ids["startofprev"]
        self.no_speech, self.first_time = ids["notimestamps"] - 1, ids["notimestamps"] + 1
        if self.first_time + TIMESTAMPS > size:
            raise FormatError(f"the model's vocabulary of {size:,} has no room for Whisper's timestamps")
        self.multilingual, self.tasks = size != ENGLISH_ONLY, {name: ids[name] for name in ("transcribe", "translate")}
        self.languages: dict[str, int] = {
            name: token for name, token in ids.items() if self.start < token < ids["translate"]
        }
        listed = read_list(metadata, SUPPRESSED, int) if SUPPRESSED in metadata else []
        symbols = [token for token in listed if 0 <= token < self.end]
        self.suppressed = [*symbols, *range(self.end + 1, self.first_time), *range(self.first_time + TIMESTAMPS, size)]

    def language(self, given: object) -> str | None:
        """The code for a code, a tag such as "pt-BR" or an English name. None leaves it to detection."""
        name = given.strip().lower().replace("_", "-").partition("-")[0] if isinstance(given, str) else given
        if name in (None, "", "auto"):
            return None if self.multilingual else "en"
        code = _CODES.get(str(name), str(name))
        if code not in self.languages:
            raise ArgumentError(f"unknown language {given!r:.60}; this model has {', '.join(sorted(self.languages))}")
        if code != "en" and not self.multilingual:
            raise ArgumentError(f"this model knows only English, not {given!r:.60}")
        return code

    def opening(self, language: str, task: str) -> list[int]:
        return [self.start, self.languages[language], self.tasks[task]] if self.multilingual else [self.start]

    def encode(self, text: str) -> list[int]:
        """The name of a timestamp or a control token stays text."""
        controls = frozenset(range(self.end, len(self.tokenizer)))
        return self.tokenizer.encode_plain(f" {text.strip()}", controls) if text.strip() else []

    def text(self, tokens: Iterable[int]) -> str:
        return b"".join(self.tokenizer.piece(token) for token in tokens if token < self.end).decode(errors="replace")
