"""What the processes share to talk: the authenticated transport, and the encodings of rows."""
