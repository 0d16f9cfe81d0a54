"""The package's one logger. Warnings are for users; each decision is a debug record."""

import logging

log = logging.getLogger("tfos_feed")

NOTICE_SECONDS = 30.0  # A wait that is longer than this says what it waits for.
