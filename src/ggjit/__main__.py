"""`python -m ggjit`."""

from ggjit.cli import main

main()
