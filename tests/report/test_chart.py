import math
from xml.etree import ElementTree

import pytest
from report.support import HOSTILE

from paceline.report.chart import MAX_POINTS, Series, chart_svg


def drawn(*series, **options):
    """The texts of a chart's file, and its lines in percent from the top left."""
    root = ElementTree.fromstring(chart_svg(series, "seconds", "top-1", **options).encode())
    lines = [path.get("d", "") for path in root.findall(".//{*}svg[@viewBox]/{*}path")]
    return [text.text for text in root.findall(".//{*}text")], lines


def test_points_lie_where_the_axes_say():
    texts, lines = drawn(
        Series("ours", [(0, 0), (5, 25), (10, 100)]), Series("theirs", [(2, 50)]), title="Race"
    )
    assert texts[:7] == ["Race", "0", "20", "40", "60", "80", "100"]
    assert texts[7:] == ["0", "2", "4", "6", "8", "10", "seconds", "top-1", "ours", "theirs"]
    assert lines == ["M0,100 50,75 100,0", "M20,50"]


def test_a_missing_value_leaves_a_gap():
    assert drawn(Series("a", [(0, 0), (1, 1), (2, math.nan), (4, 1)]))[1] == ["M0,100 25,0M100,0"]


def test_a_long_line_is_thinned_and_keeps_its_ends():
    points = drawn(Series("a", [(n, n) for n in range(50_001)]))[1][0].split()
    assert len(points) <= MAX_POINTS + 2 and (points[0], points[-1]) == ("M0,100", "100,0")


@pytest.mark.parametrize(
    "values", [[], [0], [7, 7], [-3, -1], [1e-320, 0], [1e299, -1e299], [1, 1 + 1e-15], [math.inf]]
)
def test_any_range_fits_the_plot(values):
    texts, (line,) = drawn(Series("a", [(value, value) for value in values]))
    assert all(0 <= float(n) <= 100 for n in line.strip("M").replace(",", " ").split()) and len(texts) < 20


def test_names_stay_text():
    texts, _ = drawn(*(Series(name, [(0, 0)]) for name in [*HOSTILE[:4], "\0\udcff"]))
    assert texts[-5:] == [*HOSTILE[:4], "\ufffd\ufffd"]
