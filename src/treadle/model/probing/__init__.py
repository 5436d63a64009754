"""Finding out what a model can do, by running a tiny copy of it."""
