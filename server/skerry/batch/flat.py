"""Flattens a batch job's results into rows for a data frame. Failed rows are skipped."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

from skerry.batch.output import RowResult, read_results


def feature_rows(path: str | PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield a dict for each feature of each result, with the input row's data columns."""
    for result in _read_successful_results(path):
        islands = {index: number for number, island in enumerate(result.islands) for index in island.features}
        for index, feature in enumerate(result.features):
            location = {"feature": feature.text, "index": index, "start": feature.start, "end": feature.end}
            metrics = _get_fields(feature, "attribution", "alone", "in_context", "spread")
            yield _build_row(result, location | metrics | {"island": islands[index]})


def pair_rows(path: str | PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield a dict for each selected pair of each result, or with `all_pairs` for every pair."""
    for result in _read_successful_results(path):
        ranks = {pair.features: rank for rank, pair in enumerate(result.pairs, 1)}
        for pair in result.all_pairs or result.pairs:
            i, j = pair.features
            location = {"first": result.features[i].text, "second": result.features[j].text, "i": i, "j": j}
            metrics = _get_fields(pair, "kind", "strength", "alone", "in_context", "spread")
            yield _build_row(result, location | metrics | {"rank": ranks.get(pair.features)})


def source_rows(path: str | PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield a dict for each source of each part of each result's target, strongest first within a part."""
    for result in _read_successful_results(path):
        for index, part in enumerate(result.parts or ()):
            for rank, source in enumerate(part.sources, 1):
                location = {"part": part.text, "part_index": index, "rank": rank, "source": source.text}
                yield _build_row(
                    result, location | _get_fields(source, "start", "end", "message", "in_context", "exact")
                )


def _read_successful_results(path: str | PathLike[str]) -> Iterator[RowResult]:
    return (outcome for outcome in read_results(path) if isinstance(outcome, RowResult))


def _get_fields(value: object, *names: str) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _build_row(result: RowResult, fields: dict[str, Any]) -> dict[str, Any]:
    """Merge `fields` with the result's own. An input column whose name collides gets the prefix `extra.`."""
    row = _get_fields(result, "row", "text", "target", "contrast", "full_score") | fields
    for name, cell in result.extra.items():
        while name in row:
            name = f"extra.{name}"
        row[name] = cell
    return row
