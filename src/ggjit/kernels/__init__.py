"""Templates and tuned schedules. A kernel here is a function of its sources; it asks for capabilities, never a backend."""
