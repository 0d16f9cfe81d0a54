"""Code that runs in the worker, beside `map_fun`."""
