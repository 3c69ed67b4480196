"""What every operation stands on: the invocation, its routines, their scopes, and slots."""
