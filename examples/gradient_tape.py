"""A custom training loop with a schedule, a metric and checkpoints, checked against one process."""

import tempfile
from typing import Any

import numpy as np

from tfos_feed import TFCluster, testing

GLOBAL_BATCH = 32


def main_fun(args: None, ctx: Any) -> list[np.ndarray]:
    import keras
    import tensorflow as tf

    feed, strategy, checkpoints = ctx.get_data_feed(), ctx.strategy(), ctx.checkpoint_callback(every_steps=10)
    batch_size = GLOBAL_BATCH // ctx.num_workers
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
        all_steps = feed.num_epochs * feed.steps_per_epoch(batch_size)
        optimizer = keras.optimizers.SGD(
            keras.optimizers.schedules.CosineDecay(0.05, all_steps), momentum=0.9
        )
        optimizer.build(model.trainable_variables)
        error = keras.metrics.MeanAbsoluteError()

    def step(x: Any, y: Any) -> None:
        # The last batches of an epoch are smaller, so the global batch is counted rather than assumed.
        rows = tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(tf.shape(x)[0], tf.float32))
        with tf.GradientTape() as tape:
            predicted = model(x, training=True)
            loss = tf.reduce_sum(tf.square(predicted - y)) / rows
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        error.update_state(y, predicted)

    distributed_step = tf.function(lambda batch: strategy.run(step, batch), reduce_retracing=True)
    dataset = strategy.experimental_distribute_dataset(feed.dataset(batch_size))
    for epoch in range(checkpoints.restore(model, optimizer), feed.num_epochs):
        error.reset_state()
        for batch in dataset:
            distributed_step(batch)
            checkpoints.step()
        ctx.report({"epoch": epoch + 1, "error": error.result()})  # Every worker asks for the result.
        checkpoints.save(epoch + 1)
    return model.get_weights()


if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    rows = list(zip(x, np.sin(x[:, :1]) + x[:, 1:2], strict=True))
    with tempfile.TemporaryDirectory() as folder, testing.local_spark() as spark:
        cluster = TFCluster.run(spark, main_fun, None, 2, checkpoint_dir=folder, max_restarts=1)
        report = cluster.train(spark.sparkContext.parallelize(rows, 1), num_epochs=3, on_report=print)
    alone = testing.run_in_process(main_fun, None, rows, num_epochs=3)
    print(report)
    difference = max(abs(a - b).max() for a, b in zip(report.results[0], alone, strict=True))
    print(f"Largest difference from one process: {difference:.1e}")
