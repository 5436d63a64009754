"""These names have moved to `model/weights/`. This module goes once its users have switched."""

from treadle.model.weights.folder import is_intact as is_intact
from treadle.model.weights.publish import publish as publish
