"""Any file system that Spark can use, through Hadoop's FileSystem in a JVM on this host."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tfos_feed._spark.files import LOCAL_FS, ChecksumError, Entry, LocalFiles, Storage
from tfos_feed._wire.file_client import PIECE

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject, JVMView


class HadoopFiles(LocalFiles):
    """Bytes pass to and from the JVM through a scratch file, as Py4J would send them as text."""

    def __init__(self, jvm: JVMView, filesystem: JavaObject, scratch: str) -> None:
        self._jvm, self._fs, self._scratch = jvm, filesystem, scratch
        self._path = jvm.org.apache.hadoop.fs.Path
        self._copy = jvm.org.apache.commons.io.IOUtils.copyLarge

    def stat(self, path: str) -> Entry | None:
        with _as_os_error(path):
            return (
                _entry(self._fs.getFileStatus(self._path(path)))
                if self._fs.exists(self._path(path))
                else None
            )

    def list(self, path: str) -> list[Entry]:
        with _as_os_error(path):
            return sorted(map(_entry, self._fs.listStatus(self._path(path))), key=lambda entry: entry.name)

    def make_folder(self, path: str) -> None:
        with _as_os_error(path):
            if not self._fs.mkdirs(self._path(path)):
                raise OSError(f"cannot make the folder {path}")

    def delete(self, path: str) -> None:
        with _as_os_error(path):
            if not self._fs.delete(self._path(path), True) and self._fs.exists(self._path(path)):
                raise OSError(f"cannot delete {path}")

    def rename(self, source: str, target: str) -> None:
        with _as_os_error(target):
            if not self._fs.rename(self._path(source), self._path(target)):
                raise OSError(f"cannot rename {source} to {target}")

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[Callable[[Any], object]]:
        def write(data: Any) -> None:
            with tempfile.NamedTemporaryFile(dir=self._scratch) as piece, _as_os_error(path):
                piece.write(data)
                piece.flush()
                with contextlib.closing(self._jvm.java.io.FileInputStream(piece.name)) as source:
                    self._copy(source, stream)

        with _as_os_error(path), contextlib.closing(self._fs.create(self._path(path), True)) as stream:
            yield write

    def read(self, path: str) -> Iterator[bytes]:
        with _as_os_error(path), contextlib.closing(self._fs.open(self._path(path))) as stream:
            while True:
                with tempfile.NamedTemporaryFile(dir=self._scratch) as piece:
                    with contextlib.closing(self._jvm.java.io.FileOutputStream(piece.name)) as target:
                        self._copy(stream, target, 0, PIECE)
                    data = piece.read()
                if not data:
                    return
                yield data


def _entry(status: JavaObject) -> Entry:
    return Entry(
        status.getPath().getName(), status.isDirectory(), status.getLen(), status.getModificationTime()
    )


_MOST_CAUSES = 12
_JAVA_ERRORS: dict[str, type[OSError]] = {
    "java.io.FileNotFoundException": FileNotFoundError,
    "org.apache.hadoop.fs.ChecksumException": ChecksumError,
}


@contextlib.contextmanager
def _as_os_error(path: str) -> Iterator[None]:
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JError, PySparkException) as error:
        text, *causes = _chain(error)
        kind = next((kind for name, kind in _JAVA_ERRORS.items() if text.startswith(name)), OSError)
        # Hadoop's local files call it "not found" whenever one cannot be opened.
        if kind is FileNotFoundError and re.search(r"\((?!No such file)[A-Z][^()]*\)$", text):
            kind = OSError
        raise kind("; caused by ".join([f"{path}: {text}", *causes])) from None


def _chain(error: Exception) -> list[str]:
    """Java's exception and its causes, but for those whose words the ones before have quoted."""
    java, texts = getattr(error, "java_exception", None) or getattr(error, "_origin", None), list[str]()
    for _ in range(_MOST_CAUSES):
        if java is None:
            break
        # A remote exception's message has the server's stack in it.
        text = re.sub(r"\s*\n\s+at .*", "", java.toString(), flags=re.DOTALL)
        texts += [] if any(text in each for each in texts) else [text]
        java = java.getCause()
    return texts or [str(error)]


def literal(path: str) -> str:
    """The glob that matches only this path."""
    return re.sub(r"([][{}*?\\])", r"\\\1", path)


class HadoopStorage(Storage):
    def __init__(
        self, jvm: JVMView, settings: Callable[[], JavaObject], scratch: str, is_in_a_container: bool = False
    ) -> None:
        """`settings` gives Hadoop's, as they are now."""
        super().__init__(is_in_a_container)
        self._jvm, self._settings, self._scratch = jvm, settings, scratch

    @property
    def default_fs(self) -> str:
        name = str(self._settings().get("fs.defaultFS"))
        return LOCAL_FS if name == "file:///" else name.rstrip("/")

    def resolve(self, uri: str) -> tuple[LocalFiles, str]:
        with _as_os_error(uri):
            path = self._jvm.org.apache.hadoop.fs.Path(uri)
            filesystem = path.getFileSystem(self._settings())
            full = str(filesystem.makeQualified(path).toString())
        if full.startswith("file:"):
            return LocalFiles(), full
        return HadoopFiles(self._jvm, filesystem, self._scratch), full

    def glob(self, patterns: str) -> list[str]:
        hadoop, settings = self._jvm.org.apache.hadoop, self._settings()
        found: list[str] = []
        with _as_os_error(patterns):
            job = hadoop.mapred.JobConf(settings)
            hadoop.mapred.FileInputFormat.setInputPaths(job, patterns)
            for pattern in hadoop.mapred.FileInputFormat.getInputPaths(job):
                if not (statuses := pattern.getFileSystem(settings).globStatus(pattern)):
                    raise FileNotFoundError(f"There is no file or folder {pattern.toString()}.")
                found += [str(status.getPath().toString()) for status in statuses]
        return found
