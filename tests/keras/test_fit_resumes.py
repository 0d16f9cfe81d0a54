"""`fit`, killed in mid-epoch."""

import numpy as np
import pytest
from programs import regression_rows
from resuming import fit

from tfos_feed import TFCluster, WorkerDiedError, testing

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("args", "workers"),
    [
        ({"kill": 13}, (2, 3)),
        ({"kill": 30, "repeat": True}, (2, 1)),
        ({"kill": 14, "together": 2, "dropout": 0.3}, (1, 1)),
    ],
    ids=["more workers", "repeat", "random state"],
)
def test_the_same_run_again_across_a_kill_in_mid_epoch(sc, tmp_path, args, workers):
    rows = regression_rows(12 * 16 + 6)

    def submit(count, folder="checkpoints", **changes):
        given = {**args, "marker": str(tmp_path / "killed"), **changes}
        return TFCluster.run(sc, fit, given, count, checkpoint_dir=tmp_path / folder).train(
            sc.parallelize(rows, 3), 3
        )

    with pytest.raises(WorkerDiedError):
        submit(workers[0])
    report = submit(workers[1])
    steps, undisturbed = testing.run_in_process(fit, {**args, "kill": 999}, rows, 3)
    assert report.resumed_step in (8, 12) and f"Resumed after step {report.resumed_step} of epoch" in str(
        report
    )
    for taken, weights in report.results:
        assert taken == steps == 3 * 17
        for got, wanted in zip(weights, undisturbed, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=0)
