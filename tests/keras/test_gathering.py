"""The whole step's rows on every replica, for each kind of tensor, and the limit on their size."""

import numpy as np
import pytest
from programs import split_cpu

from tfos_feed import TFCluster

pytestmark = pytest.mark.slow


def columns(seed, rows):
    import tensorflow as tf

    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(rows, 3)) * 100
    lengths = rng.integers(4, size=rows)
    ragged = tf.RaggedTensor.from_row_lengths(rng.integers(-(2**62), 2**62, lengths.sum()), lengths)
    return {
        **{
            kind: tf.cast(numbers, kind)
            for kind in ("float16", "bfloat16", "float32", "float64", "int8", "bool")
        },
        "odd floats": tf.constant(rng.choice([np.nan, -np.inf, 1e-42, -0.0], rows), tf.float32),
        "bytes": tf.constant([rng.bytes(length) for length in lengths], tf.string),
        "ragged": ragged,
        "sparse": tf.sparse.from_dense(numbers * (numbers > 0)),
        "padded": ragged.to_tensor(),
    }


def test_every_kind_of_tensor_arrives_whole_on_three_replicas(sc):
    def main(args, ctx):
        import tensorflow as tf

        split_cpu(3)
        team = ctx.strategy().team
        from tfos_feed._tensorflow import slicing
        from tfos_feed._tensorflow.keras import gathering, replica

        specs = slicing.for_any_rows(slicing.spec_of(columns(0, 2))) | {
            "padded": tf.TensorSpec([None, None], "int64")
        }

        def gather(*batches):
            return gathering.Gatherer(team.exchange, tf.constant(1.0)).gather(batches[replica.number()])

        traced = tf.function(team.on_replicas(gather)).get_concrete_function(*[specs] * 3)
        for seed, sizes in enumerate([(2, 1, 3), (0, 40, 1), (1, 0, 0), (300, 2, 7)]):
            parts = [columns([seed, number], rows) for number, rows in enumerate(sizes)]
            whole = traced(*parts)
            expected = {
                name: tf.concat([p[name] for p in parts], 0) for name in specs.keys() - {"sparse", "padded"}
            }
            expected["padded"] = expected["ragged"].to_tensor()
            expected["sparse"] = tf.concat([tf.sparse.to_dense(part["sparse"]) for part in parts], 0)
            whole["sparse"] = tf.sparse.to_dense(whole["sparse"])
            assert whole.pop("ragged").to_list() == expected.pop("ragged").to_list()
            assert whole.pop("bytes").numpy().tolist() == expected.pop("bytes").numpy().tolist()
            for name, tensor in expected.items():
                got = whole[name]
                assert (got.shape, got.numpy().tobytes()) == (tensor.shape, tensor.numpy().tobytes()), name
        return len(specs)

    assert TFCluster.run(sc, main, None, 1).shutdown() == [11]


def test_large_outputs_are_not_gathered_for_a_mean_and_are_refused_past_the_limit(sc):
    def main(args, ctx):
        split_cpu(2)
        team = ctx.strategy().team
        import hard_models
        import keras

        def fit(loss, rows):
            with team.strategy.scope():
                (model := hard_models.wide(keras)).compile("sgd", loss)
            x = np.random.default_rng(0).normal(size=(rows, 3))
            model.fit(x, x[:, :1], batch_size=rows, verbose=0)
            return model.train_function

        [(_, mean)] = fit(lambda y, p: (y - p) ** 2, 64)._programs
        [(_, ratio)] = fit(hard_models.root_mean_square, 64)._programs
        with pytest.raises(ValueError, match=r"'root_mean_square' has to see all rows.*1\.2 GiB"):
            fit(hard_models.root_mean_square, 20_000)
        return mean.can_be_joined, ratio.can_be_joined

    assert TFCluster.run(sc, main, None, 1).shutdown() == [(True, False)]
