import numpy
from setuptools import Extension, setup

SPEEDUPS = Extension(
    "tfos_feed._columns._speedups",
    [f"tfos_feed/_columns/{name}.c" for name in ("_speedups", "_objects", "_packer")],
    depends=[f"tfos_feed/_columns/{name}.h" for name in ("_arrays", "_streaming", "_words")],
    include_dirs=[numpy.get_include()],
    optional=True,  # Where it cannot be compiled, the package installs without it.
)

setup(ext_modules=[SPEEDUPS])
