"""Matrix multiplication, and the quantizing of activations for it."""
