"""`python -m companion`, for when the command is not on the PATH."""

from companion.cli import main

main(prog_name="companion")
