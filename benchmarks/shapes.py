"""The inputs of the feed benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

PARTITIONS = 4


@dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    target: float | None  # The share of the limit that the feed should reach.
    make: Callable[[Any, int], Any]

    def cached(self, spark: Any, rows: int | None = None) -> Any:
        data = self.make(spark, rows or self.rows).cache()
        data.count()
        return data


def rdd_of(row: Callable[[int], Any]) -> Callable[[Any, int], Any]:
    return lambda spark, rows: spark.sparkContext.range(rows, numSlices=PARTITIONS).map(row)


def frame_of(*columns: str, partitions: int = PARTITIONS) -> Callable[[Any, int], Any]:
    return lambda spark, rows: spark.range(rows, numPartitions=partitions).selectExpr(*columns)


def binary(size: int) -> str:
    return f"cast(rpad(string(id), {size}, 'x') AS binary) AS content"


FLOATS = [f"float(rand({n})) AS c{n}" for n in range(16)]
SHAPES = [
    Shape(
        "RDD of (NumPy array of 784 bytes, label)",
        600_000,
        0.60,
        rdd_of(lambda n: (np.full(784, n % 256, np.uint8), n % 10)),
    ),
    Shape(
        "RDD of (list of 784 ints, label)",
        200_000,
        0.40,
        rdd_of(lambda n: ([(n + k) % 256 for k in range(784)], n % 10)),
    ),
    Shape("RDD of 16-float tuples", 3_000_000, 0.45, rdd_of(lambda n: tuple(n + k / 16 for k in range(16)))),
    Shape("DataFrame of 16 float columns", 4_000_000, 0.80, frame_of(*FLOATS)),
    Shape(
        "DataFrame of `array<float>[784]`",
        200_000,
        0.75,
        frame_of("transform(sequence(1, 784), k -> float(k + id)) AS x"),
    ),
    Shape("DataFrame of 784-byte binary", 1_500_000, 0.55, frame_of(binary(784))),
    Shape(
        "DataFrame of 200 KB binary, 2,000 partitions",
        6_000,
        None,
        frame_of(binary(200_000), partitions=2000),
    ),
]
