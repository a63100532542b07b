"""Recording one env."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rlparts.episodes.step import Step
from rlparts.integrations.gymnasium.copies import copy_value
from rlparts.integrations.gymnasium.recorder import UNFINISHED, Destination, Recorder, wrappers_of

_ENDED = "one after the episode ended"


class SingleRecorder(Recorder, gym.Wrapper[Any, Any, Any, Any]):
    """What `record` gives for a single env."""

    def __init__(self, env: gym.Env[Any, Any], buffer: Destination, first_stream: int) -> None:
        super().__init__(env, buffer, first_stream)
        self._resetters = [w for w in wrappers_of(env) if isinstance(w, gym.wrappers.Autoreset)]
        self._obs: Any = None
        self._restarting = False  # The next step will be a reset.

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The wrapped env's. An env made from it, as for evaluation, records nothing."""
        return self.env.spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and end its open episode with no flag."""
        self._begin_reset([0], flagged=[0] if self._fault == _ENDED else ())
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._restarting = copy_value(obs), False
        self._fault = ""
        return obs, info

    def step(
        self, action: Any, *, extras: Any = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env, and store that step unless it was an automatic reset.

        Args:
            action: As the env takes it.
            extras: Anything to store with this step, such as a log-probability.

        Returns:
            What the env returns.

        Raises:
            ValidationError: No episode is open, or the buffer refuses the step.
        """
        if self._fault:
            raise self._no_episode()
        kept_action = action if type(action) is int else copy_value(action)
        if extras is not None:
            extras = copy_value(extras)
        self._fault = UNFINISHED
        next_obs, reward, terminated, truncated, _ = result = self.env.step(action)
        obs, self._obs = self._obs, copy_value(next_obs)
        restarted = self._restarting
        if self._resetters:
            self._restarting = any(wrapper.autoreset for wrapper in self._resetters)
        over = (terminated or truncated) and not self._restarting
        stored = False
        try:
            if not restarted:
                step = Step(obs, kept_action, reward, self._obs, terminated, truncated, extras)
                self._buffer.append(step, stream=self._first_stream)
                stored = True
        finally:
            if not stored:  # Nothing may link across the gap.
                self._end_episodes([0])
            self._fault = _ENDED if over else ""
        return result
