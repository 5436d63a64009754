"""Everything that touches a `transformers` model, from loading it to writing its weights out.

A model is loaded (`loading/`), prepared for a run (`preparing/`), run on micro-batches (`forward/`), and exported
(`weights/`). The other packages hold the operations that treadle replaces, and what decides whether it may.
"""
