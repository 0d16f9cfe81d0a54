"""What moves bytes between the processes: the authenticated transport, shared memory and files."""
