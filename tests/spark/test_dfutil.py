import os

import pytest
from programs import first_time

from tfos_feed import DataError, dfutil

SCHEMA = "a long, b array<float>, c string, d binary, e array<string>"
ROWS = [
    (1, [0.5], "ü", b"\xff\0", ["x", "y"]),
    (None, [1.0, 2.0, 3.0], "", b"", []),
    (3, None, None, None, ["z"]),
]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tensorflow_reads_what_we_write_and_so_do_we(spark, viewfs, compression):
    import tensorflow as tf

    uri, local = viewfs
    dfutil.saveAsTFRecords(
        spark.createDataFrame(spark.sparkContext.parallelize(ROWS, 4), SCHEMA), uri, compression=compression
    )
    files = sorted(map(str, local.glob("part-*")))
    examples = [
        tf.train.Example.FromString(r.numpy())
        for r in tf.data.TFRecordDataset(files, (compression or "").upper())
    ]
    assert [list(e.features.feature["b"].float_list.value) for e in examples] == [[0.5], [1, 2, 3], []]
    loaded = dfutil.loadTFRecords(spark, uri, binary_features=["d"])
    assert [kind for _, kind in loaded.dtypes] == [
        "bigint",
        "array<double>",
        "string",
        "binary",
        "array<string>",
    ]
    assert sorted(map(tuple, loaded.collect()), key=lambda row: row[0] or 2) == ROWS
    assert dfutil.isLoadedDF(loaded) and not dfutil.isLoadedDF(loaded.limit(1))
    with pytest.raises(FileExistsError):
        dfutil.saveAsTFRecords(loaded, uri)


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-3], lambda data: data[:25] + b"\xff\xff" + data[27:]],
    ids=["cut", "corrupt"],
)
def test_we_read_what_tensorflow_writes_and_name_a_damaged_file(sc, tmp_path, compression, damage):
    import tensorflow as tf

    file = tmp_path / "mine.tfrecord"
    with tf.io.TFRecordWriter(str(file), compression) as writer:
        for number in range(9):
            feature = {"n": tf.train.Feature(int64_list=tf.train.Int64List(value=[number]))}
            writer.write(tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString())
    assert [row.n for row in dfutil.loadTFRecords(sc, tmp_path).collect()] == list(range(9))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DataError, match=r"mine\.tfrecord"):
        dfutil.loadTFRecords(sc, tmp_path)


def test_a_retried_task_leaves_no_duplicate(spark, tmp_path):
    def die_once(number):
        if number == 700 and first_time(tmp_path / "died"):
            os._exit(1)
        return (number,)

    dfutil.saveAsTFRecords(
        spark.createDataFrame(spark.sparkContext.parallelize(range(1000), 2).map(die_once), "n long"),
        tmp_path / "out",
    )
    assert sorted(os.listdir(tmp_path / "out")) == ["_SUCCESS", "part-r-00000", "part-r-00001"]
    assert sorted(row.n for row in dfutil.loadTFRecords(spark, tmp_path / "out").collect()) == list(
        range(1000)
    )


def test_the_helpers_for_map_partitions():
    import tensorflow as tf
    from pyspark.sql import Row

    row = Row(a=1, b=[0.5, 1.5], c="x", d=bytearray(b"y"))
    records = dfutil.toTFExample([("a", "int"), ("b", "array<double>"), ("c", "string"), ("d", "binary")])(
        [row]
    )
    assert dfutil.fromTFExample(records, ["d"]) == [row]
    schema = dfutil.infer_schema(tf.train.Example.FromString(bytes(records[0][0])), ["d"])
    assert schema.simpleString() == "struct<a:bigint,b:array<double>,c:string,d:binary>"
    with pytest.raises(DataError, match="'m' is of type map"):
        dfutil.toTFExample([("m", "map<string,int>")])
