"""Speech to text with Whisper: reading audio, its features, decoding each window, and the result's formats."""
