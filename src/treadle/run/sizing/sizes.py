"""TEMPORARY: run/language.py still imports this name."""

from treadle.run.sizing.refusal import require_state_to_fit

require_room = require_state_to_fit
