"""What every operation stands on: the invocation, its strands, their scopes, and slots."""
