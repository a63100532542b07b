"""`ReplayBuffer`, its samplers and columns, and mixtures of buffers."""

from rlparts.saving import older_formats

older_formats.map_moved_modules(__name__)
