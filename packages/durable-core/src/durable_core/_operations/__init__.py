"""Each operation as its state machine. None of them knows of threads, pipes or HTTP."""
