"""Builds the zip that Lambda runs: the user's code, its libraries, and our packages."""
