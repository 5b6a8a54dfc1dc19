"""A tiny Whisper with random weights, sounds to give it, and a way to dictate what it says."""

import io
import json
import re
import zlib
from pathlib import Path

import av
import numpy as np

from support import tiny

RATE, WIDTH = 16000, 64
CONTROLS = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps".split()  # noqa: SIM905
ID = {name: 256 + number for number, name in enumerate(CONTROLS)}
ZERO = 256 + len(CONTROLS)  # the first timestamp
VOCAB = ZERO + 1501
# As in large-v3-turbo, there are 128 mel bins and the two sides differ.
CONFIG = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "is_encoder_decoder": True,
    "vocab_size": VOCAB,
    "d_model": WIDTH,
    "num_mel_bins": 128,
    "num_hidden_layers": 3,
    **{"encoder_layers": 3, "encoder_attention_heads": 1, "encoder_ffn_dim": 96},
    **{"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 160},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ID["endoftext"]),
    "decoder_start_token_id": ID["startoftranscript"],
    "suppress_tokens": [ord("#")],
    "scale_embedding": True,
}
IDS = [ID["startoftranscript"], *range(40, 80), ZERO + 7]
PUBLISHED_IDS = [50258, 50259, 50359, 50364, 400, 370, 452, 7177]
STORED_COLUMNS, STORED_FRAMES = np.s_[:, ::53], np.s_[:, [0, 1, 2, 57, 298, 299, 300, 301, 302, 2999]]
JFK = Path(__file__).parents[3] / "shared/public/audio/jfk.wav"


def shapes():
    found = {"encoder.conv1.weight": (WIDTH, 128, 3), "encoder.conv2.weight": (WIDTH, WIDTH, 3)}
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        hidden, layer = CONFIG[f"{side}_ffn_dim"], {"final_layer_norm": (WIDTH,)}
        layer |= {"fc1": (hidden, WIDTH), "fc2": (WIDTH, hidden)}
        layer |= {f"{each}_layer_norm": (WIDTH,) for each in attentions}
        layer |= {f"{each}.{part}_proj": (WIDTH, WIDTH) for each in attentions for part in ("q", "k", "v", "out")}
        found |= {f"{side}.layers.{n}.{k}.weight": v for n in range(CONFIG[f"{side}_layers"]) for k, v in layer.items()}
        found[f"{side}.layer_norm.weight"] = (WIDTH,)
    found |= {name.replace("weight", "bias"): shape[:1] for name, shape in found.items() if "k_proj" not in name}
    tables = {"encoder.embed_positions": 1500, "decoder.embed_positions": 448, "decoder.embed_tokens": VOCAB}
    return found | {f"{name}.weight": (rows, WIDTH) for name, rows in tables.items()}


def _fill(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return random.normal(0, 0.3, shape) if "bias" in name else random.uniform(0.5, 1.5, shape)
    sharp = 4 if "encoder_attn.q" in name else 1  # or the mean of 1,500 values would hide which are seen
    return random.normal(0, 0.3 if "embed" in name else sharp * np.prod(shape[1:]) ** -0.5, shape)


def build(folder, scaled=None):
    """`scaled` has factors for some of the tensors."""
    folder.mkdir(exist_ok=True)
    arrays = {f"model.{name}": _fill(name, shape) * (scaled or {}).get(name, 1) for name, shape in shapes().items()}
    tiny.write_safetensors(folder / "model.safetensors", arrays)
    tiny.write_json(folder / "config.json", CONFIG)
    tiny.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    letters = list(tokenizer["model"]["vocab"])[len(tiny.SPECIALS) :][:256]
    tokenizer["model"] |= {"vocab": {letter: byte for byte, letter in enumerate(letters)}, "merges": []}
    names = [*CONTROLS, *(f"{tick / 50:.2f}" for tick in range(1501))]
    tokenizer["added_tokens"] = [
        tokenizer["added_tokens"][0] | {"id": token, "content": f"<|{name}|>", "special": token < ZERO}
        for token, name in enumerate(names, 256)
    ]
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    tiny.write_json(folder / "tokenizer_config.json", {"eos_token": "<|endoftext|>"})
    return folder


def sound(seconds, rate=RATE):
    """Three tones that swell like syllables."""
    t = np.arange(round(seconds * rate)) / rate
    tones = sum(np.sin(2 * np.pi * hertz * t) for hertz in (220, 710, 1900))
    return (0.2 * tones * np.sin(2 * np.pi * t) ** 2).astype(np.float32)


def encoded(samples, rate=RATE, format="wav", codec="pcm_s16le", layout="mono"):
    """A file with the same samples in every channel."""
    file, channels = io.BytesIO(), av.AudioLayout(layout).nb_channels
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.repeat(samples, channels)[None].astype(np.float32), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def ids_of(script):
    """Such as "<0> Hi.<1.5>"."""
    parts = re.split(r"<([\d.]+)>", script)
    return [n for at, part in enumerate(parts) for n in ([ZERO + round(float(part) * 50)] if at % 2 else part.encode())]


def dictate(monkeypatch, *scripts, no_speech=False, lead=30.0):
    """Has each attempt at a window say the next script, with that `lead` in logits. Returns a list of their prompts."""
    prompts, left, current = [], iter(scripts), []

    def logits(window, tokens, wanted=1):
        window._check()
        rows = np.zeros((wanted, VOCAB), np.float32)
        rows[:, ZERO:] = -9
        if tokens == [ID["startoftranscript"]]:
            rows[0, ID["de"]] = 1
            return rows
        if wanted > 1:
            prompts.append(list(tokens))
            current[:], rows[0, ID["nospeech"]] = [*ids_of(next(left)), ID["endoftext"]], 30 * no_speech
        rows[-1, current[len(tokens) - len(prompts[-1])]] = lead
        return rows

    monkeypatch.setattr("ggjit.speech.window.Window.logits", logits)
    return prompts
