import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfos_feed._host import libc


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this policy.")
def test_only_the_threads_that_are_started_inside_are_patient():
    with ThreadPoolExecutor(1) as inside:
        with libc.patient_threads():
            inside.submit(int).result()
        assert inside.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
