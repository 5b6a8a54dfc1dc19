"""Matrix multiplication. For a quantized model on a CPU, read activations.py, packed_cpu.py, then vec_dot.py."""
