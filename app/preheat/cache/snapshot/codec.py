"""This module encodes and decodes a whole snapshot: the header, and then a FlatBuffer with the state.

A *plane* is the keys, or the values, of one layer for all the tokens. In memory the state is a row for each token,
and in the FlatBuffer it is a vector for each plane.
"""

import io
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Self

import flatbuffers
import numpy as np
from blake3 import blake3

from preheat.cache.index.tree import Node
from preheat.cache.snapshot import snapshot_generated
from preheat.cache.snapshot.header import (
    ALIGNMENT_BYTES,
    FORMAT_VERSION,
    MAX_HEADER_BYTES,
    DamagedSnapshot,
    PageRun,
    encode_header,
    header_size,
    read_header,
)
from preheat.identity import Namespace
from preheat.kv_layout import CONVOLUTION, CROSS_ATTENTION, OPAQUE, PAGE_SIZE, RowLayout, Rows

schema: Any = snapshot_generated

_ATTENTION_TYPE_TAG = 0
_TYPE_TAGS = {CONVOLUTION: 1, CROSS_ATTENTION: 2, OPAQUE: 3}
# These bound what the FlatBuffer adds to the data: for each layer or hidden state, and once for the root table.
_TABLE_OVERHEAD_BYTES = 64
_ROOT_OVERHEAD_BYTES = 256


@dataclass(frozen=True)
class Snapshot:
    """This is a snapshot's content in memory."""

    run: PageRun
    layout: RowLayout
    rows: Sequence[Rows]
    """The rows may come in pieces of any length. A decoded snapshot has one piece."""
    last_hidden_states: Mapping[int, bytes]
    """Each prompt that ended in the run left its last hidden state, under its number of tokens in the run."""

    @classmethod
    def of(cls, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> Self:
        """Returns the snapshot of consecutive pages of the index, which all have the same retention."""
        first = nodes[0]
        assert first.parent
        max_age = int(first.retention.max_age) if first.retention and first.retention.max_age < inf else 0
        tokens = b"".join(node.tokens for node in nodes)
        run = PageRun(first.namespace, first.parent.key, first.token_start, tokens, max_age)
        last_hidden_states = {}
        for page_number, node in enumerate(nodes):
            for tokens_in_page, hidden_state in (node.last_hidden_states or {}).items():
                last_hidden_states[page_number * PAGE_SIZE + tokens_in_page] = hidden_state
        return cls(run, layout, rows, last_hidden_states)

    def pages(self) -> list[Rows]:
        """Cuts the rows of a decoded snapshot into pages, without copying them."""
        return np.split(self.rows[0], range(PAGE_SIZE, self.run.length, PAGE_SIZE))

    def restore_last_hidden_states(self, nodes: Sequence[Node]) -> None:
        """Gives each of these pages of the run the last hidden states of the prompts that ended in it."""
        for tokens_in_run, hidden_state in self.last_hidden_states.items():
            prompt_length = self.run.token_start + tokens_in_run
            for node in nodes:
                if node.token_start < prompt_length <= node.token_end:
                    node.add_last_hidden_states({prompt_length - node.token_start: hidden_state})

    @property
    def size_bound(self) -> int:
        """Returns an upper bound on the size of the encoded snapshot, in bytes."""
        data_bytes = self.run.length * self.layout.token_bytes + sum(map(len, self.last_hidden_states.values()))
        table_count = len(self.layout.layers) + len(self.last_hidden_states)
        overhead_bytes = _TABLE_OVERHEAD_BYTES * table_count + _ROOT_OVERHEAD_BYTES
        description_bytes = 2 * header_size(self.run) + len(self.layout.dtype)  # The body repeats the header's fields.
        return data_bytes + overhead_bytes + description_bytes


class SnapshotEncoder:
    """An encoder reuses its buffer, so a result is valid only until the next call. Large copies release the GIL."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(0)

    def encode(self, snapshot: Snapshot) -> tuple[bytes, memoryview]:
        """Returns the header and the body."""
        if len(self._builder.Bytes) < snapshot.size_bound:
            # The spare eighth lets the buffer serve a slightly larger snapshot too.
            self._builder = flatbuffers.Builder(snapshot.size_bound * 9 // 8)
        builder = self._builder
        builder.Clear()
        run = snapshot.run
        # It is quicker to join the pieces once than to cut each into many planes.
        pieces = [np.concatenate(snapshot.rows)] if len(snapshot.layout.layers) > 1 else snapshot.rows
        planes = [self._add_plane([piece[:, columns] for piece in pieces]) for columns in snapshot.layout.columns]
        layers = [
            self._add_table("LayerData", TypeTag=_type_tag(snapshot.layout.dtype), KData=keys, VData=values)
            for keys, values in zip(planes[::2], planes[1::2], strict=True)
        ]
        hidden_states = [
            self._add_table("Activation", Length=length, Data=builder.CreateByteVector(hidden_state))
            for length, hidden_state in sorted(snapshot.last_hidden_states.items())
        ]
        entry = self._add_table(
            "KvCacheEntry",
            ModelFingerprint=run.namespace.model,
            SeqLen=run.length,
            Tokens=builder.CreateNumpyVector(np.frombuffer(run.tokens, "<u4")),
            Layers=builder.CreateVectorOfTables(layers),
            FormatVersion=FORMAT_VERSION,
            TenantId=builder.CreateString(run.namespace.tenant),
            NamespaceHash=builder.CreateByteVector(run.namespace.key),
            ParentKey=builder.CreateByteVector(run.parent_key),
            TokenStart=run.token_start,
            Dtype=builder.CreateString(snapshot.layout.dtype),
            LastActivations=builder.CreateVectorOfTables(hidden_states),
            MaxAge=run.max_age,
        )
        builder.Finish(entry)
        body = memoryview(builder.Bytes)[builder.Head() :]
        return encode_header(run, body), body

    def _add_table(self, name: str, **fields: int) -> int:
        """Adds a table of `snapshot.fbs` through its generated functions, and returns its offset."""
        getattr(schema, f"{name}Start")(self._builder)
        for field, value in fields.items():
            getattr(schema, f"{name}Add{field}")(self._builder, value)
        return int(getattr(schema, f"{name}End")(self._builder))

    def _add_plane(self, pieces: Sequence[Rows]) -> int:
        """Adds a vector of bytes, and returns its offset. NumPy copies the plane straight into the builder's buffer."""
        builder = self._builder
        size = sum(piece.size for piece in pieces)
        builder.StartVector(1, size, ALIGNMENT_BYTES)
        builder.head -= size
        plane = np.frombuffer(builder.Bytes, np.uint8, size, builder.head)
        np.concatenate(pieces, out=plane.reshape(sum(map(len, pieces)), pieces[0].shape[1]))
        return int(builder.EndVector())


def decode(data: bytes | memoryview) -> Snapshot:
    """Decodes a snapshot, or raises `DamagedSnapshot` or `NewerSnapshot`. It parses nothing before its checksum."""
    view = memoryview(data)
    header = read_header(io.BytesIO(view[:MAX_HEADER_BYTES]).read)
    body = view[header.size :]
    if len(body) != header.body_size:
        raise DamagedSnapshot(f"its body has {len(body)} bytes, not {header.body_size}")
    if blake3(body).digest() != header.body_checksum:
        raise DamagedSnapshot("its body fails its checksum")
    try:
        return _parse_body(body, header.run)
    except (struct.error, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        # Python's FlatBuffers has no verifier, so a malformed body shows as any of these.
        raise DamagedSnapshot(f"its body is malformed ({error})") from None


def _parse_body(body: memoryview, header_run: PageRun) -> Snapshot:
    """Reads the FlatBuffer, and checks that it describes the same run as the header."""
    entry = schema.KvCacheEntry.GetRootAs(body)
    namespace = Namespace(entry.NamespaceHashAsNumpy().tobytes(), entry.TenantId().decode(), entry.ModelFingerprint())
    parent_key = entry.ParentKeyAsNumpy().tobytes()
    run = PageRun(namespace, parent_key, entry.TokenStart(), entry.TokensAsNumpy().tobytes(), entry.MaxAge())
    if run != header_run or entry.SeqLen() != run.length:
        raise ValueError("it disagrees with the header")

    dtype = entry.Dtype().decode()
    layers = [entry.Layers(number) for number in range(entry.LayersLength())]
    planes = []
    for layer in layers:
        for vector in (layer.KDataAsNumpy(), layer.VDataAsNumpy()):
            planes.append(vector.reshape(run.length, vector.size // run.length))
    # Vectors that overlap could make a small file expand into any amount of memory.
    do_planes_overlap = sum(plane.size for plane in planes) > len(body)
    if do_planes_overlap or any(layer.TypeTag() != _type_tag(dtype) for layer in layers):
        raise ValueError("its layers are of an unknown kind")
    row_bytes = [plane.shape[1] for plane in planes]
    layout = RowLayout(dtype, tuple(zip(row_bytes[::2], row_bytes[1::2], strict=True)))

    tables = (entry.LastActivations(number) for number in range(entry.LastActivationsLength()))
    last_hidden_states = {table.Length(): table.DataAsNumpy().tobytes() for table in tables}
    # Opaque state has all its bytes in one plane, which can serve as the rows with no copy.
    rows = planes[0] if row_bytes[0] == sum(row_bytes) else np.concatenate(planes, axis=1)
    return Snapshot(run, layout, [rows], last_hidden_states)


def _type_tag(dtype: str) -> int:
    return _TYPE_TAGS.get(dtype, _ATTENTION_TYPE_TAG)
