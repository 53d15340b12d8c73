"""`python -m pillion`."""

from pillion.cli.app import main

main()
