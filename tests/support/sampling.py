"""CI runs a seeded sample of each long table. `make test-tables` runs all of them."""

import os
import random

EVERYTHING = bool(os.environ.get("WHOLE_TABLES"))


def sample(table, count):
    """In the table's order. SAMPLE_SEED chooses another."""
    rows = list(table)
    if EVERYTHING:
        return rows
    chosen = random.Random(os.environ.get("SAMPLE_SEED", "0")).sample(range(len(rows)), count)
    return [rows[at] for at in sorted(chosen)]
