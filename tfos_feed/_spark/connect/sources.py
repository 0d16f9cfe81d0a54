"""A DataFrame of Spark Connect's, as the jobs that feed and score it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tfos_feed._core.messages import ColumnSpec
from tfos_feed._spark import frames
from tfos_feed._spark.connect import plans, results, shipping
from tfos_feed._spark.connect.pinning import pinned
from tfos_feed._spark.inputs import FeedTask, Rows, ScoringTask

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class FrameSource(frames.Frame, Rows):
    def __init__(self, frame: DataFrame) -> None:
        super().__init__(frame)
        self._inputs: dict[ColumnSpec, DataFrame] = {}  # What the feeders read, in every pass of that form.

    def feed(self, task: FeedTask) -> None:
        """A pass that has given way has to go on with the very same partitions, so its runs share one plan."""
        from tfos_feed._feeder.training import feed_if_needed

        if "plan" not in task.kept:
            frame, deal = self._for_feeders(task.form)
            feeder = shipping.sealed(
                frame.sparkSession, partial(feed_if_needed, task.route, task.pass_id, deal)
            )
            if task.form not in self._inputs:
                # Each query would run an upstream shuffle again, so its rows are kept.
                has_a_shuffle = plans.has_a_shuffle(plans.text_of(frame.mapInArrow(feeder, "none int")))
                self._inputs[task.form] = pinned(frame) if has_a_shuffle else frame
            task.kept["plan"] = pinned(self._inputs[task.form].mapInArrow(feeder, "none int"))
        task.kept["plan"].collect()

    def scored(self, task: ScoringTask) -> DataFrame:
        from tfos_feed._feeder.inference import score_arrow

        frame, heading = frames.whole_rows(self._frame)
        return results.as_frame(frame, partial(score_arrow, *task, heading))

    def _for_feeders(self, form: ColumnSpec) -> tuple[DataFrame, Callable[..., bool]]:
        from tfos_feed._feeder.training import deal_arrow, deal_arrow_as_rows

        if form.as_rows:
            frame, heading = frames.whole_rows(self._frame)
            return frame, partial(deal_arrow_as_rows, form=form, heading=heading)
        frame, names, groups = self._picked(form)
        return frame, partial(deal_arrow, form=form, names=names, groups=groups)
