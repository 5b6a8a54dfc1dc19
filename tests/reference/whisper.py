"""Records transformers' features and logits for Whisper in whisper.npz: `PYTHONPATH=tests python -P THIS_FILE`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from support import whisper
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration


def features(mels):
    return WhisperFeatureExtractor(mels)(whisper.sound(3.1), sampling_rate=whisper.RATE).input_features[0]


def logits(source, ids):
    model, report = WhisperForConditionalGeneration.from_pretrained(source, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        given = torch.tensor(features(model.config.num_mel_bins)[None])
        return model(given, decoder_input_ids=torch.tensor([ids])).logits[0].numpy()[whisper.STORED_COLUMNS]


with tempfile.TemporaryDirectory() as folder:
    np.savez_compressed(
        Path(__file__).with_suffix(".npz"),
        random=logits(whisper.build(Path(folder)), whisper.IDS),
        published=logits("openai/whisper-tiny", whisper.PUBLISHED_IDS),
        **{f"mels{mels}": features(mels)[whisper.STORED_FRAMES] for mels in (80, 128)},
    )
