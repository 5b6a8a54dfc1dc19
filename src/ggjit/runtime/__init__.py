"""Loading a network onto devices, its cache, and running batches through it."""
