"""The kernel templates that most ops lower to, and the classes through which a kernel reads its operands."""
