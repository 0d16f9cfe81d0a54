"""Seconds from each fault to what the user gets, with every node gone."""

import tempfile
from pathlib import Path

import common
import harness

if __name__ == "__main__":
    table = []
    with harness.spark_and_leak_check() as (sc, check):
        for name, row in harness.faults.TABLE.items():
            with tempfile.TemporaryDirectory() as folder:
                row(sc, folder)
                check.assert_nothing_left()
                if (timed := Path(folder, "seconds")).exists():
                    table.append([name, f"{float(timed.read_text()):.1f}"])
    common.print_table(["Fault", "Seconds"], table)
