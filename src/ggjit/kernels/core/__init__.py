"""Templates that most ops lower to, and how a kernel sees its operands."""
