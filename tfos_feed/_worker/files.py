"""A worker's way to Spark's file systems, which leads through the driver."""

import contextlib
import tempfile
from collections.abc import Iterator

from tfos_feed._wire import file_client
from tfos_feed._worker.link import Link


def download(link: Link, uri: str) -> str:
    """The path of a local copy, which lies alone in a new folder."""
    with link.files() as files:
        return file_client.download(files, uri, tempfile.mkdtemp(dir=link.setup.folder), link.tick)


@contextlib.contextmanager
def output_dir(link: Link, uri: str, publishes: bool) -> Iterator[str]:
    """A local folder. If this worker `publishes`, its content goes to `uri` when the block succeeds."""
    with tempfile.TemporaryDirectory(dir=link.setup.folder) as folder, contextlib.ExitStack() as stack:
        if publishes:
            with link.saving():
                upload = stack.enter_context(
                    file_client.upload(stack.enter_context(link.files()), uri, link.tick)
                )
        yield folder
        if publishes:
            with link.saving(), stack.pop_all():
                file_client.copy_folder(folder, upload)
        link.tick()
