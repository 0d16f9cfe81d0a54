"""Which files of a folder are input, by Hadoop's rules."""

from collections.abc import Iterable

from tfos_feed.errors import DataError

MOST_BYTES = (1 << 31) - 16  # Spark reads a file into one Java array.


def is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def input_bytes(root: str, entries: Iterable[tuple[str, bool, int]], recursive: bool) -> int:
    """Checks what lies in `root`: each entry's relative path, whether it is a folder, and its size."""
    files = [
        (path, size)
        for path, is_folder, size in entries
        if not (is_folder or any(map(is_hidden, path.split("/"))))
    ]
    if not recursive and (
        folders := sorted({path.split("/")[1] for path, _ in files if path.count("/") > 1})
    ):
        more = f" and {len(folders) - 5} more" if folders[5:] else ""
        raise DataError(
            f"{root} has files in the sub-folders {folders[:5]}{more}. Give recursive=True to load those too, or a "
            "glob for just the files that you want."
        )
    for path, size in files:
        if size > MOST_BYTES:
            raise DataError(
                f"{root}{path} has {size / 2**30:.1f} GiB. Spark reads a file whole, so it has to be under 2 GiB. "
                "Split it, or read it in the workers with tf.data."
            )
    return sum(size for _, size in files)
