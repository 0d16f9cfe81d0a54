from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from tfos_feed._core import curves, report, warmth

names = st.sampled_from(["loss", "val_loss", "val_auc", "<script>&\"'", "val_<script>&\"'"])
values = st.floats(width=32) | st.lists(st.floats(), max_size=2) | st.none()


@given(st.dictionaries(st.integers(1, 50), st.dictionaries(names, values), max_size=5), st.integers(1, 60))
def test_names_stay_text_and_every_point_lies_in_its_chart(logs, epochs):
    page = ElementTree.fromstring(f"<div>{curves.html(logs, epochs)}</div>")
    assert {each.tag for each in page.iter()} <= {"div", "svg", "text", "path", "polyline", "circle"}
    for chart in page:
        assert any(chart[0].text in each for each in logs.values())
        for dot in chart.iter("circle"):
            assert 0 < float(dot.get("cx")) < int(chart.get("width"))
            assert 0 < float(dot.get("cy")) < int(chart.get("height"))


def test_a_falling_loss_is_drawn_falling():
    chart = ElementTree.fromstring(curves.html(curves.by_epoch({"loss": [3.0, 2.0, 1.5]}), 3))
    heights = [float(dot.get("cy")) for dot in chart.iter("circle")]
    assert len(heights) == 3 and heights == sorted(set(heights))


def test_the_verdict_agrees_with_the_time_that_was_waited():
    verdicts = [report.verdict(share).removeprefix("The bottleneck was ") for share in (0.05, 0.44, 0.95)]
    assert verdicts == ["the model", "Spark and the model both took time", "Spark"]


def test_an_interpreter_is_chosen_by_all_but_the_workers_role():
    def address(key=b"k", executor=1, folder="/", **env):
        return warmth.choose(key, executor, "python", folder, {"TF_CONFIG": "a", "B": "1", **env}).address

    assert address() == address(TF_CONFIG="b")
    assert (
        len(
            {
                address(),
                address(b"j"),
                address(executor=2),
                address(folder="/a"),
                address(B="2"),
                address(C=""),
            }
        )
        == 6
    )
