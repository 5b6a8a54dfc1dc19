"""`Tensor`, how an op is defined, `compile` and `grad`."""
