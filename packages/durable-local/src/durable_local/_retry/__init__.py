"""Takes a failed or stopped run on: finds what made it fail, and takes that out of its history."""
