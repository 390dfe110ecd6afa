"""Routing of the SVG's links between the words of pairs, so that they cross no other word.

A link runs in the gap above a line of text. One whose words are two lines apart or more goes through the left margin.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

LANE_WIDTH = 8

_MARGIN_WIDTH, _SVG_CORNER_RADIUS = 26, 6
_MAX_LANES = 12  # Further links share the outermost.
_MARGIN_GAP = -1  # The gap index of the left margin. Other gaps have the index of the row below them.

Point = tuple[float, float]


class Endpoint(NamedTuple):
    """The horizontal center of a word."""

    row: int
    x: float


class _Run(NamedTuple):
    """A straight segment of a link, in the gap above a row or in the margin."""

    link: int
    gap: int
    low: float
    high: float


class Routes:
    """Assigns each run a lane in its gap. A short run is closer to the words than a longer one that it overlaps."""

    def __init__(self, links: Sequence[tuple[Endpoint, Endpoint]], left: float) -> None:
        self._links, self._left = links, left
        self._lanes: dict[int, dict[_Run, int]] = defaultdict(dict)
        runs = [run for index, link in enumerate(links) for run in _split_runs(index, *link)]
        for run in sorted(runs, key=lambda run: run.high - run.low):
            run_lanes = self._lanes[run.gap]
            inner_lanes = [lane for other, lane in run_lanes.items() if other.low <= run.high and run.low <= other.high]
            run_lanes[run] = min(1 + max(inner_lanes, default=0), _MAX_LANES)

    def get_gap_height(self, row: int) -> int:
        return LANE_WIDTH * max(self._lanes[row].values(), default=0)

    def build_paths(self, tops: Sequence[float], height: float) -> list[str]:
        """Return each link's SVG path, for rows at the y coordinates `tops` whose words have this `height`."""
        lanes = {(run.link, gap): lane for gap, run_lanes in self._lanes.items() for run, lane in run_lanes.items()}
        margin_lane_width = min(LANE_WIDTH, _MARGIN_WIDTH / max(self._lanes[_MARGIN_GAP].values(), default=1))
        paths = []
        for link, (first, second) in enumerate(self._links):
            y = tops[second.row] - LANE_WIDTH * lanes[link, second.row]
            if second.row == first.row + 1:
                start = [(first.x, tops[first.row] + height), (first.x, y)]
            else:
                first_y = tops[first.row] - LANE_WIDTH * lanes[link, first.row]
                start = [(first.x, tops[first.row]), (first.x, first_y)]
                if second.row > first.row:
                    x = self._left - margin_lane_width * lanes[link, _MARGIN_GAP]
                    start += [(x, first_y), (x, y)]
            paths.append(_build_path([*start, (second.x, y), (second.x, tops[second.row])]))
        return paths


def _split_runs(link: int, first: Endpoint, second: Endpoint) -> list[_Run]:
    if second.row - first.row <= 1:
        return [_Run(link, second.row, *sorted((first.x, second.x)))]
    to_margin = [_Run(link, end.row, 0, end.x) for end in (first, second)]
    return [*to_margin, _Run(link, _MARGIN_GAP, first.row, second.row)]


def _build_path(points: Sequence[Point]) -> str:
    """Return an SVG path through `points`, with its right-angled corners rounded."""

    def format_curve_end(corner: Point, other: Point) -> str:
        x, y = (
            start + max(min((end - start) / 2, _SVG_CORNER_RADIUS), -_SVG_CORNER_RADIUS)
            for start, end in zip(corner, other, strict=True)
        )
        return f"{x:.1f} {y:.1f}"

    path = "M{:.1f} {:.1f}".format(*points[0])
    for before, corner, after in zip(points, points[1:], points[2:], strict=False):
        path += f"L{format_curve_end(corner, before)}Q{corner[0]:.1f} {corner[1]:.1f} {format_curve_end(corner, after)}"
    return path + "L{:.1f} {:.1f}".format(*points[-1])
