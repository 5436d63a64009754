"""The one formula for the memory that a run needs, and the sizes of a model that go into it."""
