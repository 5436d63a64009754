"""One file a task, and the assembly of a run from the rooms below."""
