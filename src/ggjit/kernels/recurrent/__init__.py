"""Linear recurrences and their short convolutions."""
