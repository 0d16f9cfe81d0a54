import os

import pytest
from programs import first_time, through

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


@pytest.mark.connect
def test_a_retried_task_leaves_no_duplicate(spark, tmp_path):
    def die_once(number):
        if number == 700 and first_time(tmp_path / "died"):
            os._exit(1)
        return number

    rows = through(spark.range(1000, numPartitions=2), lambda numbers: map(die_once, numbers))
    dfutil.saveAsTFRecords(rows.toDF("n"), tmp_path / "out")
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


def write(file, *records, compression=""):
    import tensorflow as tf

    file.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(file), compression) as writer:
        for record in records:
            writer.write(record if isinstance(record, bytes) else record.SerializeToString())
    return file


def example(**features):
    import tensorflow as tf

    record = tf.train.Example()
    for name, values in features.items():
        record.features.feature[name].int64_list.value.extend(values)
    return record


def test_a_sequence_example_loads_with_its_feature_lists(spark, tmp_path):
    import tensorflow as tf

    record = tf.train.SequenceExample(context=example(user=[7]).features)
    for step in ([11], [12, 13]):
        record.feature_lists.feature_list["clicks"].feature.add().int64_list.value.extend(step)
    loaded = dfutil.loadTFRecords(spark, write(tmp_path / "a", record, compression="ZLIB"))
    assert loaded.first().asDict() == {"clicks": [[11], [12, 13]], "user": 7}


def test_other_records_and_other_files_are_called_what_they_are(spark, tmp_path):
    import tensorflow as tf

    for record in (tf.io.serialize_tensor([1.0]).numpy(), b"plain text"):
        with pytest.raises(DataError, match=r"other\.tfrecord.*neither a tf\.train\.Example"):
            dfutil.loadTFRecords(spark, write(tmp_path / "other.tfrecord", record))
    (tmp_path / "table.csv").write_text("first,second\n1,2\n")
    with pytest.raises(DataError, match=r"table\.csv.*not a TFRecord file") as error:
        dfutil.loadTFRecords(spark, tmp_path / "table.csv")
    assert "corrupt" not in str(error.value)


def test_sub_folders_are_loaded_or_named(spark, tmp_path):
    for number, place in enumerate(["top", "day=1/a", "day=2/hour=1/a", "_temporary/a"]):
        write(tmp_path / place, example(n=[number]))
    with pytest.raises(DataError, match=r"\['day=1', 'day=2'\].*recursive=True"):
        dfutil.loadTFRecords(spark, tmp_path)
    assert sorted(row.n for row in dfutil.loadTFRecords(spark, tmp_path, recursive=True).collect()) == [
        0,
        1,
        2,
    ]
    assert dfutil.loadTFRecords(spark, tmp_path / "day=1/*").count() == 1


def test_a_schema_fixes_the_types_and_a_value_has_to_fit(spark, tmp_path):
    write(tmp_path / "a", example(ids=[1], small=[300]))
    loaded = dfutil.loadTFRecords(spark, tmp_path, schema="ids array<int>, absent string")
    assert loaded.first().asDict() == {"ids": [1], "absent": None}
    for schema in ("small tinyint", "small string"):
        lazy = dfutil.loadTFRecords(spark, tmp_path, schema=schema)
        with pytest.raises(Exception, match=r"DataError.*/a: the feature 'small' does not fit"):
            lazy.collect()
    with pytest.raises(DataError, match=r"binary_features names \['idz'\].*'ids'"):
        dfutil.loadTFRecords(spark, tmp_path, ["idz"])


@pytest.mark.connect
def test_saving_keeps_times_and_decimals_and_refuses_what_it_would_lose(spark, tmp_path):
    frame = spark.sql("SELECT date'1970-01-03' AS d, timestamp'1970-01-01 00:00:01' AS t, 1.25 AS price")
    dfutil.saveAsTFRecords(frame, tmp_path / "kept")
    assert dfutil.loadTFRecords(spark, tmp_path / "kept").first().asDict() == {
        "d": 2,
        "t": 10**6,
        "price": 1.25,
    }
    assert dfutil.loadTFRecords(spark, tmp_path / "kept", schema=frame.schema).collect() == frame.collect()
    for columns, why in [("1e300d AS big", "'big'.*32-bit float"), ("1 AS a, 2 AS a", "2 columns named 'a'")]:
        with pytest.raises(DataError, match=why):
            dfutil.saveAsTFRecords(spark.sql(f"SELECT {columns}"), tmp_path / "refused")
        assert not (tmp_path / "refused").exists()


def test_a_file_past_the_limit_is_refused_before_any_job(sc, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(3 << 30)
    jobs = sc.statusTracker().getJobIdsForGroup()
    with pytest.raises(DataError, match=r"huge has 3\.0 GiB"):
        dfutil.loadTFRecords(sc, tmp_path)
    assert sc.statusTracker().getJobIdsForGroup() == jobs


@pytest.mark.parametrize("fields", [[1], [1, 1, 2], [2]])
def test_a_message_that_holds_examples_is_no_example(fields):
    [(example, _)] = dfutil.toTFExample([("title", "string")])([{"title": "tea"}])
    record = b"".join(bytes([number << 3 | 2, len(example)]) + example for number in fields)
    with pytest.raises(DataError, match=r"neither a tf\.train\.Example"):
        dfutil.fromTFExample([(record, None)])
