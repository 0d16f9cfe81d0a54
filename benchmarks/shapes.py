"""The inputs of the feed benchmark."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

PARTITIONS = 4


@dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    make: Callable[[Any, int], Any]
    parquet: bool = False  # Otherwise it is cached.
    options: dict[str, Any] = field(default_factory=dict)
    is_usual: bool = True  # Otherwise only `feed.py` takes it, and only if it is asked for.

    def cached(self, spark: Any, rows: int | None = None) -> Any:
        data = self.make(spark, rows or self.rows).cache()
        data.count()
        return data

    @contextlib.contextmanager
    def stored(self, spark: Any) -> Iterator[Any]:
        if not self.parquet:
            yield (data := self.cached(spark))
            data.unpersist(blocking=True)
            return
        with tempfile.TemporaryDirectory() as folder:
            self.make(spark, self.rows).write.parquet(folder, mode="overwrite")
            yield spark.read.parquet(folder)


def rdd_of(row: Callable[[int], Any]) -> Callable[[Any, int], Any]:
    return lambda spark, rows: spark.sparkContext.range(rows, numSlices=PARTITIONS).map(row)


def frame_of(*columns: str, partitions: int = PARTITIONS) -> Callable[[Any, int], Any]:
    return lambda spark, rows: spark.range(rows, numPartitions=partitions).selectExpr(*columns)


def binary(size: int) -> str:
    return f"cast(rpad(string(id), {size}, 'x') AS binary) AS content"


def hashed(spark: Any, rows: int) -> Any:
    from pyspark.ml.feature import HashingTF

    texts = frame_of("transform(sequence(0, id % 40), k -> string(pmod(hash(id, k), 50000))) AS words")(
        spark, rows
    )
    return HashingTF(inputCol="words", outputCol="x", numFeatures=1 << 18).transform(texts).select("x")


HISTORIES = frame_of(
    "slice(transform(sequence(0, 40), k -> pmod(xxhash64(id, k), 1000000)), 1, pmod(hash(id), 41)) AS x"
)
STRINGS = [f"concat('v{n}-', pmod(hash(id, {n}), {10 ** (n % 4 + 2)})) AS s{n}" for n in range(8)]
FLOATS = [f"float(rand({n})) AS c{n}" for n in range(16)]
SHAPES = [
    Shape(
        "RDD of (NumPy array of 784 bytes, label)",
        600_000,
        rdd_of(lambda n: (np.full(784, n % 256, np.uint8), n % 10)),
    ),
    Shape(
        "RDD of (list of 784 ints, label)",
        200_000,
        rdd_of(lambda n: ([(n + k) % 256 for k in range(784)], n % 10)),
    ),
    Shape("RDD of 16-float tuples", 3_000_000, rdd_of(lambda n: tuple(n + k / 16 for k in range(16)))),
    Shape("DataFrame of 16 float columns", 4_000_000, frame_of(*FLOATS)),
    Shape(
        "DataFrame of `array<float>[784]`",
        200_000,
        frame_of("transform(sequence(1, 784), k -> float(k + id)) AS x"),
    ),
    Shape("DataFrame of 784-byte binary", 1_500_000, frame_of(binary(784))),
    Shape("Parquet: `array<bigint>` of 0 to 40 ids", 2_000_000, HISTORIES, True),
    Shape("Parquet: the same, with `pad=40`", 2_000_000, HISTORIES, True, {"pad": 40}),
    Shape("Parquet: 8 short string columns", 2_000_000, frame_of(*STRINGS), True),
    Shape("Parquet: `HashingTF` vectors, 2^18 wide, sparse", 1_000_000, hashed, True, {"dtypes": "sparse"}),
    Shape(
        "DataFrame of 200 KB binary, 2,000 partitions",
        6_000,
        frame_of(binary(200_000), partitions=2000),
        is_usual=False,
    ),
]
