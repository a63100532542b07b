"""A state, which is a nested dict with `Rows` in it, as one `.npz` file."""

import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import attrs
import numpy as np
from numpy.lib import format as npy

from rlparts.saving.atomic_file import replacing, resolve
from rlparts.saving.state import (
    CHUNK_BYTES,
    VERSION,
    Rows,
    check_version,
    dict_to_json,
    from_json,
    rows_per_chunk,
    to_json,
)
from rlparts.validation import Array, DType, Shape, State, ValidationError, check_count, invalid

FORMAT = "rlparts checkpoint"
_BEST_DEFLATE = 1032  # No honest member is packed tighter, and `savez_compressed` may be used.

Path = str | os.PathLike[str]


@contextmanager
def writing(path: Path, allow_pickle: bool) -> Iterator[Callable[[State], None]]:
    """Yield a function that writes a state. The file is synced and renamed after the block."""
    with replacing(path) as file:
        archive = zipfile.ZipFile(file, "w")
        try:
            yield _ArchiveWriter(archive, allow_pickle).write
            archive.close()
        finally:  # A broken archive is dropped unclosed, since closing could hide a Ctrl-C.
            archive.fp = None


@attrs.frozen
class _ArchiveWriter:
    """Writes each `Rows` of a state as members of its own, and all else as one member of JSON."""

    archive: zipfile.ZipFile
    allow_pickle: bool

    def write(self, state: State) -> None:
        content = json.dumps(self._add("", state))
        self._add_text("header", json.dumps({"format": FORMAT, "version": VERSION}))
        self._add_text("state", content)

    def _add(self, name: str, value: Any) -> Any:
        """Write the `Rows` in `value` as members, and return the JSON for the rest."""
        if isinstance(value, Rows):
            if value.dtype.hasobject:
                texts = enumerate(self._json_lists(name, value))
                members = [self._add_text(f"{name}/{number}", text) for number, text in texts]
            else:
                members = [self._add_array(name, value.shape, value.dtype, value.pieces())]
            return {"$rows": [value.dtype.name, value.shape, members]}
        if type(value) is dict and all(type(key) is str for key in value):
            pairs = [(key, self._add(f"{name}/{key}".lstrip("/"), value[key])) for key in value]
            return dict_to_json(pairs)
        return to_json(name, value, self.allow_pickle)

    def _json_lists(self, name: str, rows: Rows) -> Iterator[str]:
        """Yield the objects in `rows` as JSON lists of about `CHUNK_BYTES` each."""
        texts = []
        size = 0
        for item in chain.from_iterable(rows.chunks()):
            text = json.dumps(to_json(name, item, self.allow_pickle))
            texts.append(text)
            size += len(text) + 1
            if size > CHUNK_BYTES:
                yield f"[{','.join(texts)}]"
                texts = []
                size = 0
        yield f"[{','.join(texts)}]"

    def _add_text(self, name: str, text: str) -> str:
        array = np.array(text.encode())
        return self._add_array(name, (), array.dtype, [array])

    def _add_array(self, name: str, shape: Shape, dtype: DType, pieces: Iterable[Array]) -> str:
        """Write one `.npy` member. Return its name, which is `name` made safe and unique."""
        name = re.sub(r"[^\w./-]", "_", name.removeprefix("storage/"))[:200]
        while f"{name}.npy" in self.archive.NameToInfo:
            name += "_"
        with self.archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(member, header)
            for piece in pieces:  # Each is checksummed while it is in cache.
                member.write(piece.reshape(-1).view(np.uint8).data)
        return name


@contextmanager
def reading(path: Path, allow_pickle: bool) -> Iterator[State]:
    """Yield the state. Its `Rows` are read inside the block, where any fault is the file's."""
    with open(resolve(path), "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield _ArchiveReader(archive, os.fstat(file.fileno()).st_size, allow_pickle).state()
        except (ValidationError, MemoryError):
            raise
        except Exception as error:  # Damage can surface as almost any error.
            got = f"a damaged, truncated or foreign file ({type(error).__name__}: {error})"
            raise invalid(os.fspath(path), f"a whole {FORMAT}", got) from error


@attrs.frozen
class _ArchiveReader:
    """Reads the JSON at once, and the members of each `Rows` only when they are asked for."""

    archive: zipfile.ZipFile
    file_size: int
    allow_pickle: bool

    def state(self) -> State:
        header = self._json("header") if "header.npy" in self.archive.NameToInfo else {}
        if header.get("format") != FORMAT:
            raise ValueError(f"an archive, but not an {FORMAT}")
        check_version(header["version"])
        return dict(self._json("state"), version=header["version"])

    def _json(self, name: str) -> Any:
        with self._open(name) as (member, _, _):
            return json.loads(member.read(), object_hook=self._decode)

    def _decode(self, pairs: State) -> Any:
        if "$rows" not in pairs:
            return from_json(pairs, self.allow_pickle)
        dtype_name, sizes, members = pairs["$rows"]
        shape = tuple(check_count("shape", size, 0) for size in sizes)
        dtype = np.dtype(dtype_name)
        if dtype.hasobject:
            return Rows(shape, dtype, lambda: map(self._objects, members))
        (name,) = members
        with self._open(name) as (_, own_shape, own_dtype):  # Before anything is allocated for it.
            if (own_shape, own_dtype.name) != (shape, dtype.name) or dtype.kind not in "biuf":
                raise ValueError(f"{name} is {own_dtype} {own_shape}, not {dtype} {shape}")
        return Rows(shape, dtype, lambda: self._numbers(name))

    def _objects(self, name: str) -> Array:
        return np.fromiter(self._json(name), object)

    def _numbers(self, name: str) -> Iterator[Array]:
        with self._open(name) as (member, shape, dtype):
            step = rows_per_chunk(shape[1:], dtype)
            for start in range(0, shape[0], step):
                part = (min(step, shape[0] - start), *shape[1:])
                data = member.read(math.prod(part) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(part)

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], Shape, DType]]:
        """Open an array, at its data. Reading that to its end verifies the checksum."""
        info = self.archive.getinfo(f"{name}.npy")
        with self.archive.open(info) as member:
            npy.read_magic(member)
            shape, fortran_order, dtype = npy.read_array_header_1_0(member)
            size = member.tell() + math.prod(shape) * dtype.itemsize
            room = self.file_size * (_BEST_DEFLATE if info.compress_type else 1)
            if not size == info.file_size <= room:
                raise ValueError(f"{name} claims a size of {size} bytes, which the file lacks")
            if fortran_order:
                raise ValueError(f"{name} is in Fortran order")
            yield member, shape, dtype


def check_settings(state: State, own: State) -> None:
    """Refuse a checkpoint that was saved by a buffer with other settings than these."""
    saved = state["settings"]
    fields = state["storage"]["fields"]

    def applies_to_saved_rows(path: str) -> bool:
        """False for an entry of `spec` that came with a field that a class has gained since."""
        if not path or not fields or path in saved["spec"]:
            return True
        return any(f"{field}.".startswith(f"{path}.") for field in fields)

    spec = {path: entry for path, entry in own["spec"].items() if applies_to_saved_rows(path)}
    for name, value in (own | {"spec": spec}).items():
        if saved[name] != value:
            remedy = "Build the buffer with the same settings."
            raise invalid(name, f"{saved[name]}, as in the checkpoint", str(value), remedy)
