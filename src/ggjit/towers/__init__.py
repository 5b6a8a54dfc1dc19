"""The vision towers, a file for each of llama.cpp's projector types. `weights/mmproj.py` finds them by name."""
