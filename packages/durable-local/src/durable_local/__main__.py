"""`python -m durable_local` is the `durable` command."""

from durable_local._cli import main

main(prog_name="durable")
