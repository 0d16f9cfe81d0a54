"""A worker's place in the data, and its ways of reading on."""
