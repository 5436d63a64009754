"""Old import paths, until their last users have switched to `inference/sampling`."""
