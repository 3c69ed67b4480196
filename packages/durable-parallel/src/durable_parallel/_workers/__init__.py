"""Where tasks run: on threads, or in processes."""
