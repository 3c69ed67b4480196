"""Worker processes. They use only sockets and pipes, because Lambda has no /dev/shm."""
