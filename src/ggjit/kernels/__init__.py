"""Templates and tuned schedules. A kernel is a function of its sources, and asks for capabilities, never a backend."""
