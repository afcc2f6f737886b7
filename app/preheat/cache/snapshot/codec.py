"""A whole snapshot: the header, then a FlatBuffer with the state."""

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
    FORMAT_VERSION,
    MAX_HEADER,
    DamagedSnapshot,
    Run,
    encode_header,
    header_size,
    read_header,
)
from preheat.identity import Namespace
from preheat.kv_layout import CONVOLUTION, CROSS_ATTENTION, OPAQUE, PAGE_SIZE, RowLayout, Rows

schema: Any = snapshot_generated

_ATTENTION = 0
_TYPE_TAGS = {CONVOLUTION: 1, CROSS_ATTENTION: 2, OPAQUE: 3}


@dataclass(frozen=True)
class Snapshot:
    run: Run
    layout: RowLayout
    rows: Sequence[Rows]
    """In pieces of any length."""
    activations: Mapping[int, bytes]
    """By how many of the run's tokens the prompt took."""

    @classmethod
    def of(cls, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> Self:
        """Of consecutive pages of the index, with one retention."""
        first = nodes[0]
        assert first.parent
        max_age = int(first.retention.max_age) if first.retention and first.retention.max_age < inf else 0
        tokens = b"".join(node.tokens for node in nodes)
        run = Run(first.namespace, first.parent.key, first.depth * PAGE_SIZE, tokens, max_age)
        activations = {
            at * PAGE_SIZE + width: data
            for at, node in enumerate(nodes)
            for width, data in (node.activations or {}).items()
        }
        return cls(run, layout, rows, activations)

    def pages(self) -> list[Rows]:
        """Of one that was decoded, whose rows are in one piece."""
        return np.split(self.rows[0], range(PAGE_SIZE, self.run.length, PAGE_SIZE))

    def restore_activations(self, nodes: Sequence[Node]) -> None:
        """Give those of its pages that are in the index their activations back."""
        for node in nodes if self.activations else ():
            start = node.depth * PAGE_SIZE - self.run.token_start
            node.keep_activations(
                {n - start: data for n, data in self.activations.items() if 0 < n - start <= node.width}
            )

    @property
    def size_bound(self) -> int:
        """At most so many bytes, encoded."""
        run = self.run
        tables = 64 * (len(self.layout.layers) + len(self.activations)) + 256
        described = header_size(run) * 2 + len(self.layout.dtype)
        return run.length * self.layout.token_bytes + sum(map(len, self.activations.values())) + tables + described


class Encoder:
    """Reuses its memory, so a result is valid until the next call. Large copies leave the GIL free."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(0)

    def encode(self, snapshot: Snapshot) -> tuple[bytes, memoryview]:
        """The header and the body."""
        if len(self._builder.Bytes) < snapshot.size_bound:
            self._builder = flatbuffers.Builder(snapshot.size_bound * 9 // 8)
        builder, run = self._builder, snapshot.run
        builder.Clear()
        rows = np.concatenate(snapshot.rows)
        planes = [self._vector(rows[:, columns]) for columns in snapshot.layout.columns]
        layers = [
            self._table("LayerData", TypeTag=_type_tag(snapshot.layout.dtype), KData=keys, VData=values)
            for keys, values in zip(planes[::2], planes[1::2], strict=True)
        ]
        activations = [
            self._table("Activation", Length=length, Data=builder.CreateByteVector(data))
            for length, data in sorted(snapshot.activations.items())
        ]
        entry = self._table(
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
            LastActivations=builder.CreateVectorOfTables(activations),
            MaxAge=run.max_age,
        )
        builder.Finish(entry)
        body = memoryview(builder.Bytes)[builder.Head() :]
        return encode_header(run, body), body

    def _table(self, name: str, **fields: int) -> int:
        getattr(schema, f"{name}Start")(self._builder)
        for field, value in fields.items():
            getattr(schema, f"{name}Add{field}")(self._builder, value)
        return int(getattr(schema, f"{name}End")(self._builder))

    def _vector(self, plane: Rows) -> int:
        builder = self._builder
        builder.StartVector(1, plane.size, 16)
        builder.head -= plane.size
        np.frombuffer(builder.Bytes, np.uint8, plane.size, builder.head).reshape(plane.shape)[:] = plane
        return int(builder.EndVector())


def decode(data: bytes | memoryview) -> Snapshot:
    """Raises `DamagedSnapshot` or `NewerSnapshot`. Nothing is parsed before its checksum has held."""
    view = memoryview(data)
    header = read_header(io.BytesIO(view[:MAX_HEADER]).read)
    body = view[header.size :]
    if len(body) != header.body_size:
        raise DamagedSnapshot(f"its body has {len(body)} bytes, not {header.body_size}")
    if blake3(body).digest() != header.body_checksum:
        raise DamagedSnapshot("its body fails its checksum")
    try:
        return _parse(schema.KvCacheEntry.GetRootAs(body), header.run, len(body))
    except (struct.error, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise DamagedSnapshot(f"its body is malformed ({error})") from None


def _parse(entry: Any, expected: Run, size: int) -> Snapshot:
    namespace = Namespace(entry.NamespaceHashAsNumpy().tobytes(), entry.TenantId().decode(), entry.ModelFingerprint())
    parent, tokens = entry.ParentKeyAsNumpy().tobytes(), entry.TokensAsNumpy().tobytes()
    run = Run(namespace, parent, entry.TokenStart(), tokens, entry.MaxAge())
    if run != expected or entry.SeqLen() != run.length:
        raise ValueError("it disagrees with the header")
    layers = [entry.Layers(at) for at in range(entry.LayersLength())]
    planes = [
        data.reshape(run.length, data.size // run.length)
        for layer in layers
        for data in (layer.KDataAsNumpy(), layer.VDataAsNumpy())
    ]
    if (
        any(layer.TypeTag() != _type_tag(entry.Dtype().decode()) for layer in layers)
        or sum(plane.size for plane in planes) > size
    ):
        raise ValueError("its layers are of an unknown kind")
    widths = [plane.shape[1] for plane in planes]
    layout = RowLayout(entry.Dtype().decode(), tuple(zip(widths[::2], widths[1::2], strict=True)))
    ends = (entry.LastActivations(at) for at in range(entry.LastActivationsLength()))
    activations = {end.Length(): end.DataAsNumpy().tobytes() for end in ends}
    return Snapshot(run, layout, [np.concatenate(planes, axis=1)], activations)


def _type_tag(dtype: str) -> int:
    return _TYPE_TAGS.get(dtype, _ATTENTION)
