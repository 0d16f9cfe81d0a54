"""The package as its users install it, outside the checkout."""

import shutil
import sysconfig

from programs import ROOT, python, run


def bare_python(folder):
    """An interpreter with our dependencies, and without us."""
    python("-m", "venv", "--without-pip", folder / "venv", cwd=folder)
    [site] = folder.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    interpreter = folder / "venv/bin/python"
    run([interpreter, "-c", "import tfos_feed"], folder, code=1)
    return interpreter


def checkout(folder):
    return shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "out", "*.so")
    )


def wheel(folder):
    python("-m", "build", "--wheel", "--outdir", folder, checkout(folder), cwd=folder)
    return next(folder.glob("*.whl"))


def install(interpreter, package, folder):
    run([interpreter, "-m", "pip", "install", "--no-deps", "--ignore-installed", package], folder)
