"""The runners, which compute the passes that the engine schedules."""
