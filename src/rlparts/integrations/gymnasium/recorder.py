"""What every recorder does: own its streams, and know whether an episode is open."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
import weakref
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

from rlparts.episodes.buffer import EpisodeBuffer
from rlparts.validation import ValidationError, check_count, describe, invalid
from rlparts.writers import Writer

Destination: TypeAlias = EpisodeBuffer | Writer

UNFINISHED = "one after a call that has not finished"
_WORKER_MODULES = (
    "gymnasium.vector.async_vector_env",
    "stable_baselines3.common.vec_env.subproc_vec_env",
)
# By (id of a buffer, stream): the recorder that was last reset onto that stream.
_OWNERS: weakref.WeakValueDictionary[tuple[int, int], Recorder] = weakref.WeakValueDictionary()


class Recorder:
    """Goes before a Gymnasium wrapper among a class's bases.

    `_fault` is empty while the observation that the next action answers is known, and otherwise
    says why it is not.
    """

    def __init__(self, env: Any, buffer: Destination, first_stream: int) -> None:
        super().__init__(env)  # type: ignore[call-arg]  # Gymnasium's wrapper comes next.
        if not isinstance(buffer, Destination):
            raise invalid("buffer", "an EpisodeBuffer, or a writer to one", describe(buffer))
        self._buffer, self._first_stream = buffer, check_count("first_stream", first_stream, 0)
        self._fault = "one before the first `reset` of this wrapper"
        self._process = 0  # The last one that was found to be no vector env's worker.
        # A vector env first builds one env in the caller's process, where an error shows best.
        # From a worker's constructor it would show as a broken pipe, so there it waits for `reset`.
        if _vector_env_caller() == "__init__":
            self._refuse_a_copied_buffer()

    def _refuse_a_copied_buffer(self) -> None:
        if isinstance(self._buffer, EpisodeBuffer):
            got = "an EpisodeBuffer, of which each worker would fill its own copy"
            remedy = "Record the vector env, or pass a writer of an Inbox."
            raise invalid("buffer", "a writer, in a worker of a vector env", got, remedy)

    def _begin_reset(self, env_ids: list[int], flagged: Container[int] = ()) -> None:
        """Take the streams of these envs. The last stored steps of the `flagged` were ends."""
        if self._process != os.getpid():
            if _vector_env_caller():
                self._refuse_a_copied_buffer()
            self._process = os.getpid()
        self._fault = UNFINISHED
        # `end_episode` would make the buffer link its steps now, and not in bulk at the next read.
        stores_flags = type(self._buffer).append is EpisodeBuffer.append
        self._end_episodes(i for i in env_ids if not (stores_flags and i in flagged))
        for stream in (self._first_stream + env_id for env_id in env_ids):
            if (owner := _OWNERS.get((id(self._buffer), stream))) is not self:
                if owner is not None:
                    owner._fault = (
                        f"one after another env took stream {stream} (see `first_stream`)"
                    )
                _OWNERS[id(self._buffer), stream] = self

    def _end_episodes(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            self._buffer.end_episode(self._first_stream + env_id)

    def _no_episode(self, call: str = "step") -> ValidationError:
        return invalid(call, "a call in an open episode", self._fault, "Call `reset` first.")

    def close(self, **options: Any) -> None:
        """Close the env. End a writer's episodes and flush it, as only its own process can."""
        super().close(**options)  # type: ignore[misc]
        if isinstance(self._buffer, Writer) and self._process == os.getpid():
            with contextlib.suppress(RuntimeError):  # The buffer was closed first.
                for (_, stream), owner in list(_OWNERS.items()):
                    if owner is self:
                        self._buffer.end_episode(stream)
                self._buffer.flush()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_process" not in state:  # A pickle of version 0.1, which had fewer attributes.
            type(self).__init__(self, state["env"], state["_buffer"], state["_first_stream"])
        vars(self).update(state)


def wrappers_of(env: Any) -> list[Any]:
    """The wrappers of a single or a vector env, from the outermost in."""
    return [env, *wrappers_of(env.env)] if env is not env.unwrapped and hasattr(env, "env") else []


def _vector_env_caller() -> str | None:
    """The nearest calling function of a vector env that has worker processes, if there is one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") in _WORKER_MODULES:
            return frame.f_code.co_name
    return None
