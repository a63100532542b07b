"""A state, which is a nested dict with `Rows` in it, as one `.npz` file."""

import contextlib
import functools
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import attrs
import numpy as np

from rlparts.saving.atomic_file import replacing, resolve
from rlparts.saving.state import (
    CHUNK_BYTES,
    VERSION,
    Rows,
    check_version,
    from_json,
    rows_per_chunk,
    to_json,
)
from rlparts.validation import Array, DType, Shape, State, ValidationError, check_count, invalid

FORMAT = "rlparts checkpoint"
_BEST_DEFLATE = 1032  # No honest member is packed tighter, and `savez_compressed` may be used.

Path = str | os.PathLike[str]


@contextlib.contextmanager
def writing(path: Path, allow_pickle: bool) -> Iterator[Callable[[State], None]]:
    """Yield a function that writes a state. The file is synced and renamed after the block."""
    with replacing(path) as file:
        archive = zipfile.ZipFile(file, "w")
        try:
            yield _ArchiveWriter(archive, allow_pickle).write
            archive.close()
        finally:  # A broken archive is dropped unclosed, since closing could hide a Ctrl-C.
            archive.fp = None


class _ArchiveWriter:
    def __init__(self, archive: zipfile.ZipFile, allow_pickle: bool) -> None:
        self.archive, self.allow_pickle = archive, allow_pickle

    def write(self, state: State) -> None:
        content = json.dumps(self.add("", state))
        self.add_text("header", json.dumps({"format": FORMAT, "version": VERSION}))
        self.add_text("state", content)

    def add(self, name: str, value: Any) -> Any:
        """Write the `Rows` in `value` as members, and return the JSON for the rest."""
        if isinstance(value, Rows):
            if value.dtype.hasobject:
                members = self._add_objects(name, value)
            else:
                members = [self._add_rows(name, value)]
            return {"$rows": [value.dtype.name, list(value.shape), members]}
        if type(value) is dict and all(type(key) is str for key in value):
            pairs = [[key, self.add(f"{name}/{key}".lstrip("/"), v)] for key, v in value.items()]
            return {"$dict": pairs} if any(key[:1] == "$" for key in value) else dict(pairs)
        return to_json(name, value, self.allow_pickle)

    def add_text(self, name: str, text: str) -> str:
        array = np.array(text.encode())
        return self._add_rows(name, Rows((), array.dtype, lambda: [array[None]]))

    def _add_rows(self, name: str, rows: Rows) -> str:
        name = re.sub(r"[^\w./-]", "_", name.removeprefix("storage/"))[:200]
        while f"{name}.npy" in self.archive.NameToInfo:
            name += "_"
        with self.archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": rows.shape}
            np.lib.format.write_array_header_1_0(member, header)
            for piece in rows.pieces():  # Each is checksummed while it is in cache.
                member.write(piece.reshape(-1).view(np.uint8).data)
        return name

    def _add_objects(self, name: str, rows: Rows) -> list[str]:
        members: list[str] = []
        texts, size = [], 0
        for chunk in rows.chunks():
            for item in chunk:
                texts.append(json.dumps(to_json(name, item, self.allow_pickle)))
                size += len(texts[-1]) + 1
                if size > CHUNK_BYTES:
                    members.append(self.add_text(f"{name}/{len(members)}", f"[{','.join(texts)}]"))
                    texts, size = [], 0
        return [*members, self.add_text(f"{name}/{len(members)}", f"[{','.join(texts)}]")]


@contextlib.contextmanager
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


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile, file_size: int, allow_pickle: bool) -> None:
        self.archive, self.file_size, self.allow_pickle = archive, file_size, allow_pickle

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
        dtype, shape, members = pairs["$rows"]
        rows = Rows(tuple(check_count("shape", size, 0) for size in shape), np.dtype(dtype), list)
        if rows.dtype.hasobject:
            return attrs.evolve(rows, chunks=functools.partial(self._objects, *members))
        (name,) = members
        with self._open(name) as (_, shape, dtype):  # Now, before anything is allocated for it.
            if (shape, dtype.name) != (rows.shape, rows.dtype.name) or dtype.kind not in "biuf":
                raise ValueError(f"{name} is {dtype} {shape}, not {rows.dtype} {rows.shape}")
        return attrs.evolve(rows, chunks=functools.partial(self._numbers, name))

    def _objects(self, *names: str) -> Iterator[Array]:
        return (np.fromiter(self._json(name), object) for name in names)

    def _numbers(self, name: str) -> Iterator[Array]:
        with self._open(name) as (member, shape, dtype):
            step = rows_per_chunk(shape[1:], dtype)
            for start in range(0, shape[0], step):
                part = (min(step, shape[0] - start), *shape[1:])
                data = member.read(math.prod(part) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(part)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], Shape, DType]]:
        """Open an array, at its data. Reading that to its end verifies the checksum."""
        info = self.archive.getinfo(f"{name}.npy")
        with self.archive.open(info) as member:
            np.lib.format.read_magic(member)
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
            size = member.tell() + math.prod(shape) * dtype.itemsize
            room = self.file_size * (_BEST_DEFLATE if info.compress_type else 1)
            if not size == info.file_size <= room:
                raise ValueError(f"{name} claims a size of {size} bytes, which the file lacks")
            if fortran_order:
                raise ValueError(f"{name} is in Fortran order")
            yield member, shape, dtype


def check_settings(state: State, own: State) -> None:
    """Refuse a checkpoint that was saved by a buffer with other settings than these."""
    saved, fields = state["settings"], state["storage"]["fields"]
    # A class that has gained a field may come with a new entry in `spec`, which is left out.
    spec = {
        path: entry
        for path, entry in own["spec"].items()
        if not (path and fields)
        or path in saved["spec"]
        or any(f"{field}.".startswith(f"{path}.") for field in fields)
    }
    for name, value in (own | {"spec": spec}).items():
        if saved[name] != value:
            remedy = "Build the buffer with the same settings."
            raise invalid(name, f"{saved[name]}, as in the checkpoint", str(value), remedy)
