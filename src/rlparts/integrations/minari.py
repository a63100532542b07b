"""Minari data sets, into an `EpisodeBuffer` and out of one."""

from __future__ import annotations

import itertools
import shutil
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlparts import EpisodeBuffer, Step
from rlparts.nest import batch_kind, join, keys_of, map_leaves, values_of
from rlparts.validation import (
    Array,
    as_array,
    as_mask,
    check_flag,
    check_instance,
    check_shape,
    describe,
    import_extra,
    invalid,
)

minari: Any = import_extra("minari", "minari")
tqdm: Any = import_extra("tqdm", "minari")
# ruff: noqa: E402
import gymnasium as gym

_LARGE = 100_000  # Steps. A smaller data set gets its progress bar only if it turns out slow.
_OURS = "exported_by_rlparts"  # In a data set's metadata.
_UNFLAGGED = "ended_without_a_flag"  # In an episode's metadata.
_TUPLE_KEY = "_index_"  # How Minari names the parts of a tuple.


def load(
    dataset: Any, buffer: EpisodeBuffer, *, infos: bool = False, progress: bool | None = None
) -> int:
    """Append each episode of a Minari data set to `buffer`. Open episodes there stay open.

    Args:
        dataset: A `MinariDataset`, or the id of a local one. Nothing is downloaded.
        buffer: Where the steps go.
        infos: Store the info that each step returned as its `extras`. Without this, the only
            extras are those that `export` wrote.
        progress: Whether to show a progress bar. By default a large or slow data set has one.

    Returns:
        The number of steps that were read.

    Raises:
        ValidationError: The data set has more steps than `buffer` can hold, or the buffer refuses
            an episode. The episodes before that one stay stored.
    """
    check_instance("buffer", buffer, EpisodeBuffer)
    infos = check_flag("infos", infos)
    dataset = minari.load_dataset(dataset) if isinstance(dataset, str) else dataset
    total = int(check_instance("dataset", dataset, minari.MinariDataset).total_steps)
    if total > buffer.capacity:
        remedy = "Raise it, or choose episodes with `dataset.filter_episodes`."
        raise invalid(
            "capacity", f"room for the data set's {total} steps", str(buffer.capacity), remedy
        )
    ours, unflagged = dataset.storage.metadata.get(_OURS), set()
    if ours:
        notes = dataset.storage.get_episode_metadata(dataset.episode_indices)
        unflagged = {int(note["id"]) for note in notes if note.get(_UNFLAGGED)}
    with _progress_bar(f"Loading {dataset.id}", total, progress) as bar:
        for episode in dataset.iterate_episodes():
            extras = episode.infos or None
            if not infos:
                extras = extras.get("extras") if ours and extras else None
            _append(buffer, episode, _from_infos(extras, len(episode)), episode.id in unflagged)
            bar.update(len(episode))
    return total


def _append(buffer: EpisodeBuffer, episode: Any, extras: Any, unflagged: bool) -> None:
    terminated = as_mask("terminations", episode.terminations)
    truncated = as_mask("truncations", episode.truncations) & (not unflagged)
    # A flag before the last step ends an episode, as it would in `append`.
    stops = np.flatnonzero((terminated | truncated)[:-1]) + 1
    for start, stop in itertools.pairwise([0, *stops.tolist(), len(episode)]):
        ids = buffer.append_episode(
            _entries(episode.observations, start, stop + 1),
            _entries(episode.actions, start, stop),
            episode.rewards[start:stop],
            terminated=terminated[stop - 1],
            extras=_entries(extras, start, stop),
        )
        # `append_episode` sets one flag or the other, but a last step can have both or neither.
        if terminated[stop - 1] == truncated[stop - 1] and len(ids) == stop - start:
            buffer.update(ids[-1:], {"truncated": truncated[stop - 1 : stop]})


def _entries(nest: Any, start: int, stop: int) -> Any:
    """Some steps of a field, in a form that `append_episode` cannot take for another."""
    if isinstance(nest, list | np.ndarray):
        return nest[start:stop]
    if isinstance(nest, tuple) and len(nest) == stop - start:  # Parts, or steps?
        return [map_leaves(lambda _, field, t=t: field[t], nest) for t in range(start, stop)]
    return map_leaves(lambda _, field: field[start:stop], nest)


def _from_infos(infos: Any, length: int, path: str = "infos") -> Any:
    """Give one entry a step. Minari's first entry is the reset's, where it has one."""
    if infos is None:
        return None
    if isinstance(infos, Mapping):
        parts = {key: _from_infos(part, length, join(path, key)) for key, part in infos.items()}
        positions = [f"{_TUPLE_KEY}{index}" for index in range(len(parts))]
        return tuple(map(parts.get, positions)) if parts and {*positions} == {*parts} else parts
    if np.shape(infos)[:1] not in ((length,), (length + 1,)):
        raise invalid(path, f"one entry for each of {length} steps", describe(infos))
    rows = infos[len(infos) - length :]
    is_text = isinstance(rows[0], bytes)
    return [text.decode() for text in rows] if is_text else rows


def export(
    buffer: EpisodeBuffer,
    dataset_id: str,
    env: Any,
    *,
    progress: bool | None = None,
    **metadata: Any,
) -> Any:
    """Write the stored episodes as a new local Minari data set, without loss.

    An episode that has no flag at its end is truncated for Minari's readers, and `load` undoes
    that. Extras go into `infos["extras"]`.

    Args:
        buffer: Its steps are written as they were appended, whatever its view.
        dataset_id: Such as "cartpole/expert-v0".
        env: The env that gave the steps, or its id or spec. Of a vector env, only the spaces are
            kept.
        progress: Whether to show a progress bar. By default a large or slow export has one.
        **metadata: For `minari.create_dataset_from_buffers`, such as `author` and `description`.

    Returns:
        The `MinariDataset`.

    Raises:
        ValidationError: The id is malformed or taken, the buffer is empty, or its steps do not fit
            the env's spaces or Minari's format. No data set is left behind.
    """
    if not len(check_instance("buffer", buffer, EpisodeBuffer)):
        raise invalid("buffer", "at least one step", "an empty one")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise invalid(
            "dataset_id", "an id such as 'cartpole/expert-v0'", describe(dataset_id)
        ) from None
    folder = minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise invalid("dataset_id", "a new one", f"that of {folder}", "Raise its version.")
    options = _about(env) | metadata
    options.setdefault("jpeg_encoding", False)  # It would change the pixels.
    spaces = options["observation_space"], options["action_space"]
    unflagged: list[int] = []

    def episodes(bar: Any) -> Iterator[Any]:
        for number, episode in enumerate(buffer.episodes()):
            steps = episode.data
            if not (steps.terminated[-1] or steps.truncated[-1]):
                steps.truncated[-1] = True
                unflagged.append(number)
            yield _to_minari(steps, *spaces)
            bar.update(len(episode.ids))

    try:
        bar = _progress_bar(f"Exporting {dataset_id}", len(buffer), progress)
        with bar, warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
            dataset = minari.create_dataset_from_buffers(dataset_id, episodes(bar), **options)
        dataset.storage.update_episode_metadata([{_UNFLAGGED: True}] * len(unflagged), unflagged)
        dataset.storage.update_metadata({_OURS: True})
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return dataset


def _about(env: Any) -> dict[str, Any]:
    """Minari's keywords for an env and its spaces."""
    if isinstance(env, gym.vector.VectorEnv):
        spaces, env = (env.single_observation_space, env.single_action_space), None
    elif isinstance(env, str | gym.envs.registration.EnvSpec):
        with gym.make(env) as env:
            spaces = env.observation_space, env.action_space
    else:
        spaces = check_instance("env", env, gym.Env).observation_space, env.action_space
    return {"env": env, "observation_space": spaces[0], "action_space": spaces[1]}


def _to_minari(steps: Step, obs_space: gym.Space[Any], action_space: gym.Space[Any]) -> Any:
    observations = map_leaves(_chain, steps.obs, steps.next_obs)
    extras = _to_infos(steps.extras, "extras")
    return minari.data_collector.EpisodeBuffer(
        observations=_in_space("obs", obs_space, observations),
        actions=_in_space("action", action_space, steps.action),
        rewards=steps.reward,
        terminations=steps.terminated,
        truncations=steps.truncated,
        infos=None if extras is None else {"extras": extras},
    )


def _chain(path: str, obs: Array, next_obs: Array) -> Array:
    """Give an episode's T + 1 observations."""
    if not np.array_equal(obs[1:], next_obs[:-1].astype(obs.dtype), obs.dtype.kind == "f"):
        got, remedy = "another (see `trust_flags`)", "Minari keeps only one of the two."
        raise invalid(
            join("obs", path).rstrip("."), "the `next_obs` of the step before", got, remedy
        )
    return np.concatenate([obs, next_obs[-1:]])


def _in_space(path: str, space: Any, values: Any) -> Any:
    """Minari reads a field back by its space, but writes it without looking."""
    is_dict, is_tuple = isinstance(space, gym.spaces.Dict), isinstance(space, gym.spaces.Tuple)
    if is_dict or is_tuple:
        keys = tuple(space.keys()) if is_dict else tuple(range(len(space)))
        if batch_kind("", values) is None or set(keys_of(values)) != set(keys):
            raise invalid(path, f"the parts {list(keys)} of the env's space", describe(values))
        pairs = zip(keys, values_of(values, keys), strict=True)
        parts = {key: _in_space(join(path, key), space[key], part) for key, part in pairs}
        return parts if is_dict else tuple(parts.values())
    if isinstance(space, gym.spaces.Text):
        return [check_instance(path, text, str) for text in values]
    if space.shape is None:
        raise invalid(path, "a space that Minari can store", str(space))
    array = as_array(path, values)
    return check_shape(path, array, (len(array), *space.shape), f"The env's space is {space}.")


def _to_infos(extras: Any, path: str) -> Any:
    """Give dicts and tuples of T + 1 entries. The first stands for the reset, and is a copy."""
    if extras is None:
        return None
    if batch_kind("", extras):
        keys = keys_of(extras)
        pairs = zip(keys, values_of(extras, keys), strict=True)
        parts = {key: _to_infos(part, join(path, key)) for key, part in pairs}
        if type(extras) in (list, tuple):
            return tuple(parts.values())
        if odd := [key for key in keys if not isinstance(key, str) or "/" in key]:
            raise invalid(path, "keys that are text with no slash", describe(odd[0]))
        return parts
    rows = np.concatenate([extras[:1], extras])
    if rows.dtype.hasobject and all(isinstance(row, str) for row in rows):
        return rows.tolist()
    return as_array(path, rows, "Minari stores only numbers and text.")


def _progress_bar(title: str, total: int, progress: bool | None) -> Any:
    shown = progress is None or check_flag("progress", progress)
    delay = 0 if progress or total >= _LARGE else 2
    return tqdm.tqdm(desc=title, total=total, unit="step", disable=not shown, delay=delay)
