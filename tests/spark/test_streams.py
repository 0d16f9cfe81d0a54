import pytest
from programs import lockstep

from tfos_feed import DataError, TFCluster


def take_steps(args, ctx):
    batches = []
    for batch in ctx.get_data_feed().batches(10, columns=args["columns"]):
        batches.append(batch.tolist())
        lockstep(ctx)
        if len(batches) == args["steps"]:
            break
    return batches


def test_a_streaming_dataframe_is_one_endless_pass_that_stops_with_the_workers(spark):
    stream = (
        spark.readStream.format("rate-micro-batch")
        .option("rowsPerBatch", 77)
        .option("numPartitions", 2)
        .load()
    )
    cluster = TFCluster.run(spark, take_steps, {"columns": "value", "steps": 20}, 2, queue_bytes=1)
    assert not cluster.train(stream).finished
    results = cluster.shutdown()
    ids = [row for batches in results for batch in batches for row in batch]
    assert len(set(ids)) == len(ids) == 400 and set(range(5 * 77)) <= set(ids)
    assert not spark.streams.active


def test_a_stream_cannot_be_counted(spark):
    cluster = TFCluster.run(spark, lambda args, ctx: ctx.get_data_feed().num_rows, None, 1)
    with pytest.raises(DataError, match="A stream has no number of rows"), cluster:
        cluster.train(spark.readStream.format("rate").load())


@pytest.mark.filterwarnings("ignore:DStream is deprecated")
def test_a_dstream_stops_with_the_workers(sc):
    from pyspark.streaming import StreamingContext

    ssc = StreamingContext(sc, 0.1)
    stream = ssc.queueStream([sc.parallelize(range(n, n + 51), 2) for n in range(0, 510, 51)])
    cluster = TFCluster.run(sc, take_steps, {"columns": None, "steps": 12}, 2)
    cluster.train(stream)
    ssc.start()
    ids = [row for batches in cluster.shutdown(ssc) for batch in batches for row in batch]
    assert len(set(ids)) == len(ids) == 240 and set(range(204)) <= set(ids)
    assert StreamingContext.getActive() is None and sc.parallelize([1]).sum() == 1
