"""The shards of one run, as learners and writers call them."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from rlparts.integrations.ray.shard import Status, ray
from rlparts.writers.ratio import Counts, Deadline, Ratio

_forked_from_ray: list[bool] = []  # For each fork that led to this process.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forked_from_ray.append(ray.is_initialized()))


class Unanswered(TimeoutError):
    """A call to a shard is still under way."""


def connected() -> Any:
    """Give the `ray` module, which would start a cluster of its own if it were used without one."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not initialised. Connect to your cluster with ray.init first.")
    if any(_forked_from_ray):
        raise RuntimeError("Ray does not work in a forked process. Use a Ray task, or an Inbox.")
    return ray


def new_token() -> int:
    """A number that names one call, with room above it for those of a writer's later calls."""
    return uuid.uuid4().int >> 66


def fetch(replies: Any, timeout: float) -> Any:
    """Wait for one reply or a list of them. An error is raised as the shard raised it."""
    try:
        return connected().get(replies, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.GetTimeoutError as error:
        raise Unanswered(f"Waited {timeout} s for a shard to answer.") from error
    except ray.exceptions.RayActorError as error:
        cause = "it was closed, its creator ended, or it died with no checkpoint_dir"
        raise RuntimeError(f"A shard is gone: {cause}.") from error


def when_collected(copy: object, last_call: Callable[..., Any], *arguments: Any) -> None:
    """Make a last call for `copy` once it is dropped, as a task's arguments are at its end."""

    def call() -> None:
        with contextlib.suppress(RuntimeError, Unanswered):  # The shards may have gone first.
            last_call(*arguments)

    weakref.finalize(copy, call).atexit = False  # By then Ray may be half shut down.


@attrs.frozen
class Cluster:
    """The actors, which are none once it is closed, and the rules that all their callers share."""

    actors: tuple[Any, ...]
    in_parts: bool = True
    ratio: Ratio = attrs.Factory(lambda: Ratio(1, None, 1, 0))

    def call(
        self, shard: int, method: str, *arguments: Any, token: int = 0, results: int = 1
    ) -> Any:
        """Start a method of a shard. Gives its reply, or a list of them for several `results`."""
        connected()
        if not self.actors:
            raise RuntimeError("This ShardedReplay is closed.")
        call = self.actors[shard].call
        call = call if results == 1 else call.options(num_returns=results)
        return call.remote(token or new_token(), method, *arguments)

    def counts(self, statuses: list[Status]) -> Counts:
        """Sum up how the shards stand."""
        drawable = (sum if self.in_parts else max)(status.drawable for status in statuses)
        return Counts(
            sum(status.rows for status in statuses),
            sum(status.inserted for status in statuses),
            sum(status.sampled for status in statuses),
            drawable < max(status.wanted for status in statuses),
            sum(status.writers for status in statuses),
        )

    def wait(
        self,
        survey: Callable[[], list[Status]],
        allowed: Callable[[Counts], float],
        wanted: str,
        timeout: float,
    ) -> list[Status]:
        """Repeat `survey` until what is `allowed` is above 0. Gives the last one."""
        deadline, pause = Deadline(timeout), 0.001
        while True:
            statuses = survey()
            counts = self.counts(statuses)
            if allowed(counts) > 0:
                return statuses
            if deadline.has_passed(counts.progress()):
                raise self.ratio.timed_out(deadline, wanted, counts)
            pause = min(2 * pause, 0.05)
            time.sleep(pause)
