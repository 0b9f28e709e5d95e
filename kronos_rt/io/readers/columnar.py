"""Parquet and Feather files as Arrow tables, within the limit on expanded size."""

from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from kronos_rt.io.readers.limits import check_expansion


def read_parquet(data: IO[bytes], limit: int) -> pa.Table:
    """Return the Parquet file `data` as a table. Raises DataError if it expands past `limit` bytes."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(data)
    columns = [metadata.schema.column(i) for i in range(metadata.num_columns)]
    size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for i, column in enumerate(columns):
            chunk = group.column(i)
            # A run of equal values takes almost no room even before compression, so the values are counted too.
            size += max(chunk.total_uncompressed_size, chunk.num_values * max(column.length, 8))
    check_expansion(size, limit)
    # Text is read as a dictionary, so that a long string in every row can be measured before it is copied.
    texts = [column.path for column in columns if column.physical_type == "BYTE_ARRAY"]
    table = parquet.ParquetFile(data, metadata=metadata, read_dictionary=texts).read()
    check_expansion(sum(_plain_size(chunk) for column in table.columns for chunk in column.chunks), limit)
    return table


def read_feather(data: IO[bytes], limit: int) -> pa.Table:
    """Return the Feather file `data` as a table. Raises DataError at the first batch that is past `limit` bytes."""
    reader = pa.ipc.open_file(data)
    batches, size = [], 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)):
        batches.append(batch)
        size += sum(map(_plain_size, batch.columns))
        check_expansion(size, limit)
    return pa.Table.from_batches(batches, reader.schema)


def _plain_size(array: pa.Array) -> int:
    """Return the bytes of `array` once each row of a dictionary of text has its own copy."""
    if pa.types.is_dictionary(array.type) and array.type.value_type in (pa.string(), pa.large_string(), pa.binary()):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return array.nbytes
