"""Old import paths, until their last users have switched to `inference/sampling`."""

_PREFILL_TOKENS: dict[bool, int] = {}
