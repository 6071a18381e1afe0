"""For `python -m st_hardneg.cli` and `accelerate launch -m st_hardneg.cli`."""

from st_hardneg.cli import main

main()
