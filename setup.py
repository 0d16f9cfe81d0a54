import numpy
from setuptools import Extension, setup

SPEEDUPS = Extension(
    "tfos_feed._columns._speedups",
    ["tfos_feed/_columns/_speedups.c"],
    include_dirs=[numpy.get_include()],
    optional=True,  # Where it cannot be compiled, the package installs without it.
)

setup(ext_modules=[SPEEDUPS])
