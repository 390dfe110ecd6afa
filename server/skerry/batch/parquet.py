"""Streams a Parquet file in batches of rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from skerry.batch.columns import ColumnMapping
from skerry.batch.input_file import InputFile
from skerry.batch.reader import Record, convert_to_json
from skerry.batch.verbatim import map_verbatim_values
from skerry.errors import make_field_error

_BATCH_ROWS = 256


def read_records(input_file: InputFile, columns: ColumnMapping) -> Iterator[Record]:
    for row_number, cells in enumerate(_read_rows(input_file), 1):
        for name in filter(columns.get_option, cells):
            try:
                cells[name] = _decode_bytes(cells[name])
            except UnicodeDecodeError:
                problem = (
                    f"the column {name!r} of {input_file.name} contains bytes that are not UTF-8, in row {row_number}"
                )
                raise make_field_error("input", f"{problem}. Store it as text, or pass --keep {name!r}") from None
            location = f"the column {name!r} of {input_file.name}, in row {row_number},"
            map_verbatim_values({columns.get_option(name): cells[name]}, partial(_reject_null_fields, location))
        yield Record(row_number, convert_to_json(cells))


def _reject_null_fields(location: str, value: Any) -> None:
    """Parquet gives each struct the other structs' fields as nulls, which a template would write into the prompt."""
    if isinstance(value, dict) and None in value.values():
        problem = f"{location} contains a tool or tool call with a null, which Parquet also stores for a missing key"
        raise make_field_error("input", f"{problem}. Store tools and arguments as JSON text")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _reject_null_fields(location, item)


def _read_rows(input_file: InputFile) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise make_field_error("input", "Parquet needs Skerry's parquet extra: pip install '.[parquet]'") from error
    with input_file.open_binary() as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            names = table.schema_arrow.names
            if len(set(names)) < len(names):
                raise make_field_error("input", f"{input_file.name} has duplicate column names; rename one")
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                for scalars in zip(*batch.columns, strict=True):
                    yield dict(zip(names, map(_convert_scalar, scalars), strict=True))
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise make_field_error("input", f"{input_file.name} cannot be read as Parquet: {error}") from None


def _convert_scalar(scalar: Any) -> Any:
    """Convert an Arrow value. A time that Python cannot represent (nanoseconds, years past 9999) becomes a string."""
    import pyarrow

    try:
        return scalar.as_py()
    except ValueError, OverflowError:
        if isinstance(scalar, pyarrow.StructScalar):
            return {name: _convert_scalar(field) for name, field in scalar.items()}
        if isinstance(scalar, pyarrow.ListScalar):
            return [_convert_scalar(item) for item in scalar.values]
        return scalar.cast(pyarrow.string()).as_py()


def _decode_bytes(cell: Any) -> Any:
    """Decode all bytes in `cell` as UTF-8. Some programs store text in binary columns."""
    if isinstance(cell, dict):
        return {name: _decode_bytes(field) for name, field in cell.items()}
    if isinstance(cell, list):
        return [_decode_bytes(item) for item in cell]
    return cell.decode() if isinstance(cell, bytes) else cell
