"""The feed asks Spark for small Arrow batches, and changes nothing else by that."""

import pyspark
import pytest
from pyspark.accumulators import AccumulatorParam

from tfos_feed._driver.spark import planning

pytestmark = pytest.mark.skipif(pyspark.__version__.startswith("3."), reason="Spark 3 has no limit in bytes")

SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"


@pytest.fixture
def images(spark):
    return spark.range(100, numPartitions=1).selectExpr("binary(rpad(string(id), 100000, 'x')) AS image")


def seen_in_batches(frame, columns=1):
    class Lists(AccumulatorParam):
        def zero(self, value):
            return []

        def addInPlace(self, first, second):
            return first + second

    seen = frame.sparkSession.sparkContext.accumulator([], Lists())

    def feeder(batches):
        seen.add(list(map(len, batches)))
        yield from ()

    planning.planned(frame, feeder, columns).count()
    return seen.value


def test_batches_are_small_for_the_feed_alone(spark, images):
    assert seen_in_batches(images) == [20] * 5
    assert seen_in_batches(images, columns=16) == [40, 40, 20]
    assert spark.conf.get(SETTING, None) is None


def test_the_users_own_limit_holds(spark, images):
    spark.conf.set(SETTING, 6_000_000)
    try:
        assert seen_in_batches(images) == [60, 40]
    finally:
        spark.conf.unset(SETTING)


def test_a_function_upstream_keeps_sparks_batches(images):
    firsts = images.mapInArrow(lambda batches: (batch.slice(0, 1) for batch in batches), images.schema)
    assert seen_in_batches(firsts) == [1]


def test_the_sessions_other_settings_reach_the_task(spark, images):
    spark.conf.set(rows := "spark.sql.execution.arrow.maxRecordsPerBatch", 15)
    try:
        assert seen_in_batches(images) == [15] * 6 + [10]
    finally:
        spark.conf.unset(rows)
