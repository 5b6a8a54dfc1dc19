"""`Tensor`, the means of defining an op (define.py), `compile` and `grad`. The ops themselves are one folder up."""
