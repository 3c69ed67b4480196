"""The first plugin, so that what the others import is compiled once, and not by each process."""

import os
import sys

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
