"""What the docs promise of both buffers, kept in plain dicts and lists, one row at a time."""

import dataclasses

import attrs
import numpy as np
import pytest

from rlparts import NStep, NStepRow, Prioritized, SequenceRow, Sequences, ValidationError
from tests.helpers import at_path, exact, replaced, stack, tree_map

ALPHA, EPSILON = 0.5, 0.25
WHOLE_EPISODES = "whole episodes"  # The stream that `append_episode` writes to.


class Oracle:
    """Stands beside one buffer. `rows` has every row that it was ever given, by id."""

    def __init__(self, capacity, sampler):
        self.capacity, self.window = capacity, sampler.window
        self.prioritized = isinstance(sampler, Prioritized)
        self.replace = self.prioritized or sampler.replace
        self.rows, self.first_id = [], 0
        self.priorities, self.highest = {}, 1.0
        self.ages = []  # Of every row that was drawn.

    @property
    def ids(self):
        return range(self.first_id, len(self.rows))

    def write(self, rows, priorities=None):
        """One write, which is over before any of its rows can be read. Gives the ids."""
        ids = list(range(len(self.rows), len(self.rows) + len(rows)))
        self.rows += rows
        self.first_id = max(self.first_id, len(self.rows) - self.capacity)
        self.prioritize(ids, [self.highest] * len(ids) if priorities is None else priorities)
        return ids

    def prioritize(self, ids, priorities):
        for id_, priority in zip(ids, priorities, strict=True):
            if id_ in self.ids:
                self.priorities[id_], self.highest = priority, max(self.highest, priority)

    def priorities_from(self, source, errors):
        """Those that the rows of `source` get in a merge."""
        if errors is None and self.prioritized and source.prioritized:
            return [source.priorities[id_] for id_ in source.ids]
        return priorities_of(errors)

    def clear(self):
        self.first_id = len(self.rows)

    def drawable(self):
        return list(self.ids)

    def in_window(self):
        return self.drawable()[-(self.window or 0) :]

    def count_as_drawn(self, ids):
        self.ages += [len(self.rows) - 1 - id_ for id_ in ids]

    def draw(self, size, seed):
        """The ids and weights for an integer seed."""
        ids = np.array(self.in_window())
        if not self.prioritized:
            indices = np.random.RandomState(seed).choice(len(ids), size, self.replace)
            return sorted(ids[indices].tolist()), np.ones(size)
        masses = np.array([self.priorities[id_] for id_ in ids]) ** ALPHA
        targets = (np.random.default_rng(seed).random(size) + np.arange(size)) / size
        indices = masses.cumsum().searchsorted(targets * masses.sum())
        return ids[indices].tolist(), masses[indices].min() / masses[indices]

    def check_unseeded(self, ids, weights):
        assert set(ids) <= set(self.in_window())
        assert self.replace or len(set(ids)) == len(ids)
        masses = np.array([self.priorities[id_] for id_ in ids]) ** (ALPHA * self.prioritized)
        np.testing.assert_allclose(weights, masses.min() / masses, 1e-6)

    def check_ids_and_priorities(self, buffer):
        assert buffer.stored_ids() == self.ids and len(buffer) == len(self.ids)
        assert buffer.stored_ids().stop == len(self.rows)
        assert buffer.count_drawable() == len(self.drawable())
        if self.prioritized:
            expected = [self.priorities[id_] for id_ in self.ids]
            assert buffer.get_priorities(self.ids).tolist() == expected
            total = sum(self.priorities[id_] ** ALPHA for id_ in self.in_window())
            assert buffer.priorities.total() == pytest.approx(total, 1e-12)
            assert buffer.priorities.highest == self.highest

    def stats(self):
        drawn = len(self.ages)
        return {
            "stored": len(self.ids),
            "appended": len(self.rows),
            "drawn": drawn,
            "replay_ratio": drawn / max(len(self.rows), 1),
            "mean_age": sum(self.ages) / max(drawn, 1),
        }

    def check_stats(self, buffer):
        assert attrs.asdict(buffer.stats()) == self.stats() | {"nbytes": buffer.nbytes}

    def check_too_few(self, buffer):
        """A draw of one row more than can be drawn is refused."""
        if not (count := len(self.in_window())) or not self.replace:
            with pytest.raises(ValidationError, match="batch_size"):
                buffer.sample_batch(count + 1)


def priorities_of(errors):
    return None if errors is None else [abs(error) + EPSILON for error in errors]


@dataclasses.dataclass
class Link:
    """How one step stands on its stream."""

    stream: object
    previous: int | None
    place: int
    ends: bool  # Whether its episode is known to end with it.
    unflagged_reset: bool = False  # Whether its `obs` ended the episode before it.
    abandoned: bool = False  # Whether its writer left after it, with the episode open.
    next: int | None = None


class EpisodeOracle(Oracle):
    def __init__(self, capacity, sampler, view, hindsight, trust_flags):
        super().__init__(capacity, sampler)
        self.view, self.hindsight, self.trust_flags = view, hindsight, trust_flags
        self.links, self.newest = [], {}  # By id; by stream.

    # Writing

    def write_steps(self, steps, streams, priorities=None):
        ids = self.write(steps, priorities)
        for id_, step, stream in zip(ids, steps, streams, strict=True):
            previous = self.newest.get(stream)
            link = Link(stream, previous, 0, bool(step.terminated or step.truncated))
            if previous is not None:
                last = self.links[previous]
                last.next = id_
                if not last.ends and previous in self.ids and not self.trust_flags:
                    differs = exact(step.obs) != exact(self.rows[previous].next_obs)
                    last.ends = link.unflagged_reset = differs
                link.place = 0 if last.ends else last.place + 1
            self.links.append(link)
            self.newest[stream] = id_
        return ids

    def end_episode(self, stream):
        if stream in self.newest:
            self.links[self.newest[stream]].ends = True

    def abandon(self, stream):
        if stream in self.newest:
            link = self.links[self.newest[stream]]
            link.ends, link.abandoned = True, link.abandoned or not link.ends

    def may_have_changed_stream(self, id_):
        """Whole episodes share an unused stream, and move to another if the caller takes it."""
        if (previous := self.links[id_].previous) is None or previous not in self.ids:
            return False
        since = [link for link in self.links[previous + 1 : id_] if isinstance(link.stream, int)]
        return any(link.previous is None or link.previous < self.first_id for link in since)

    def detach(self, id_):
        self.links[self.links[id_].previous].next = self.links[id_].previous = None

    def merge(self, source, priorities):
        """Take the source's steps with their links, on streams that go no further."""
        offset, old_ids = len(self.rows) - source.first_id, source.ids
        links = [dataclasses.replace(source.links[id_]) for id_ in old_ids]
        ids = self.write([source.rows[id_] for id_ in old_ids], priorities)
        for link in links:
            link.stream = "merged"
            if link.previous is not None and link.previous in old_ids:
                link.previous += offset
            else:
                link.previous, link.unflagged_reset = None, False
            if link.next is None:
                link.ends = True
            else:
                link.next += offset
        self.links += links
        return ids

    def merge_step_by_step(self, source, priorities):
        """As `merge`, for an overridden `append`, which can be told only of streams and ends."""
        ids, streams = [], {}  # By the source's ids.
        steps = [(i, source.rows[i], dataclasses.replace(source.links[i])) for i in source.ids]
        unflagged = set(filter(source.ends_unflagged, source.ids))
        for k, (id_, step, link) in enumerate(steps):
            stream = streams[id_] = streams.get(link.previous) or object()
            ids += self.write_steps([step], [stream], priorities and priorities[k : k + 1])
            if id_ in unflagged:
                self.abandon(stream)
            elif link.ends or link.next is None:
                self.end_episode(stream)
        return ids

    def update(self, ids, values):
        """`values` has, by path, one value an id. Of repeated ids the last wins."""
        for id_, k in {id_: k for k, id_ in enumerate(ids) if id_ in self.ids}.items():
            for path, column in values.items():
                self.rows[id_] = replaced(self.rows[id_], path, column[k])
                if path in ("terminated", "truncated") and column[k]:
                    self._cut(id_)

    def _cut(self, id_):
        link = self.links[id_]
        for place, later in enumerate(self.onwards(id_)[1:]):
            self.links[later].place = place
        link.ends, link.abandoned = True, False
        if link.next is not None:
            self.links[link.next].unflagged_reset = False

    def clear(self):
        super().clear()
        self.newest = {}

    # Following links

    def onwards(self, id_, across_episodes=False):
        ids = [id_]
        while (link := self.links[ids[-1]]).next is not None and (across_episodes or not link.ends):
            ids.append(link.next)
        return ids

    def earlier(self, id_, across_episodes=False):
        """The stored steps before this one, from the oldest."""
        ids = []
        while (id_ := self.links[id_].previous) is not None and id_ in self.ids:
            if self.links[id_].ends and not across_episodes:
                break
            ids.insert(0, id_)
        return ids

    def episodes(self):
        return [self.onwards(id_) for id_ in self.ids if not self.earlier(id_)]

    def drawable(self):
        if (view := self.view) is None:
            return list(self.ids)

        def is_finished(id_):
            ids = self.onwards(id_, view.across_episodes)
            if view.pad is True or (view.length and len(ids) >= view.length):
                return True
            return view.pad == "ends" and not view.across_episodes and self.links[ids[-1]].ends

        return [i for i in self.ids if self.links[i].place % view.stride == 0 and is_finished(i)]

    def unflagged_resets(self):
        return sum(self.links[id_].unflagged_reset for id_ in self.ids)

    def ends_unflagged(self, id_):
        link = self.links[id_]
        return link.abandoned or (link.next is not None and self.links[link.next].unflagged_reset)

    def has_a_run(self):
        """Whether a stream holds 8 episodes in a row that ended with no flag in under 16 steps."""
        runs = {}  # By the last step of an episode.
        for ids in self.episodes():
            is_suspect = self.ends_unflagged(ids[-1]) and self.links[ids[-1]].place + 1 < 16
            runs[ids[-1]] = runs.get(self.links[ids[0]].previous, 0) + 1 if is_suspect else 0
        return max(runs.values(), default=0) >= 8

    def refuses(self, draws):
        """Whether a draw, or else a `get`, is refused for its links."""
        view = self.view or Sequences(1)
        follows_links = view.length != 1 or view.before or (draws and self.hindsight)
        return bool(follows_links) and self.has_a_run()

    def stats(self):
        episodes = len(self.episodes())
        return super().stats() | {
            "episodes": episodes,
            "mean_length": len(self.ids) / max(episodes, 1),
            "unflagged_resets": self.unflagged_resets(),
        }

    # Reading

    def goals(self, id_):
        """The goals that a drawn row can have. None stands for the stored one."""
        if not (hindsight := self.hindsight):
            return [None]
        future = self.onwards(id_)
        sources = {"future": future, "final": future[-1:], "episode": self.earlier(id_) + future}
        achieved = [self.rows[i].next_obs["achieved_goal"] for i in sources[hindsight.strategy]]
        return [None] * (hindsight.ratio < 1) + achieved

    def window_of(self, id_, goal):
        """The steps before this one, and those from it on, each as a dict by id."""
        view = self.view or Sequences(1)
        earlier = self.earlier(id_, view.across_episodes)[::-1][: view.before][::-1]
        onwards = self.onwards(id_, view.across_episodes)[: view.length]
        steps = {i: self.rows[i] for i in earlier + onwards}
        if goal is not None:
            for i in steps.keys() & {*self.earlier(id_), *self.onwards(id_)}:
                steps[i] = relabelled(steps[i], goal, self.hindsight)
                if steps[i].terminated and len(self.onwards(i)) > 1:
                    earlier = [j for j in earlier if j > i or i >= id_]
                    onwards = [j for j in onwards if j <= i or i < id_]
        for i, step in steps.items():
            if view.across_episodes and self.links[i].ends and not step.terminated:
                steps[i] = step._replace(truncated=True)
        return {i: steps[i] for i in earlier}, {i: steps[i] for i in onwards}

    def read(self, id_, goal=None):
        """One row of `Batch.data`, and one of `Batch.ids`."""
        view, (earlier, onwards) = self.view, self.window_of(id_, goal)
        steps = list(onwards.values())
        if view is None:
            return steps[0], id_
        if not isinstance(view, Sequences):
            return (n_step_row if isinstance(view, NStep) else row_to_the_end)(view, steps), id_
        ids = [-1] * (view.before - len(earlier)) + [*earlier, *onwards]
        ids += [-1] * (view.length - len(onwards))
        by_id = {-1: tree_map(np.zeros_like, steps[0])} | earlier | onwards
        over_time = [by_id[i] for i in ids]
        if view.fill == "edge":
            real = [t for t, i in enumerate(ids) if i >= 0]
            over_time = [over_time[min(max(t, real[0]), real[-1])] for t in range(len(ids))]
        row = stack(over_time)
        at = dict.fromkeys(view.first_only, 0) | (view.at or {})
        for path, times in sorted(at.items()):  # A container, and then its parts.
            picked = [at_path(over_time[view.before + t], path) for t in np.ravel(times)]
            row = replaced(row, path, stack(picked) if np.ndim(times) else picked[0])
        for path in view.omit:
            row = replaced(row, path, None)
        return SequenceRow(row, np.array(ids) >= 0), ids if view.step_ids else id_


def relabelled(step, goal, hindsight):
    def ask(function, step):
        batch = stack([step])
        goals = batch.next_obs["achieved_goal"], batch.next_obs["desired_goal"]
        takes_steps = function.__code__.co_argcount == 3
        return (function(*goals, steps=batch) if takes_steps else function(*goals))[0]

    new = replaced(replaced(step, "obs.desired_goal", goal), "next_obs.desired_goal", goal)
    if ends := hindsight.terminated_fn:
        fell = step.terminated and not ask(ends, step)
        new = new._replace(terminated=bool(fell or ask(ends, new)))
    return new._replace(reward=ask(hindsight.reward_fn, new))


def discounted(view, steps):
    """The sum of the rewards, and the discount of what comes after them."""
    reward = sum(view.gamma**k * float(step.reward) for k, step in enumerate(steps))
    return reward, 0 if steps[-1].terminated else view.gamma ** len(steps)


def n_step_row(view, steps):
    first = steps[0]
    reward, discount = np.float32(discounted(view, steps))
    return NStepRow(first.obs, first.action, reward, steps[-1].next_obs, discount, first.extras)


def row_to_the_end(view, steps):
    """What the documented `ReturnsToEnd` gives."""
    first, last = steps[0], steps[-1]
    returns = {"return": discounted(view, steps)[0], "terminated": last.terminated}
    return {"obs": first.obs, "action": first.action} | returns
