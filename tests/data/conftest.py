import pytest

from treadle.data.corpus import open_corpus
from treadle.data.options import DataOptions

import tiny


class Reader:
    """Opens data with the byte tokenizer, and shows examples as text with the scored parts in «»."""

    def __init__(self, cache):
        self.cache, self.tokenizer = cache, tiny.tokenizer()

    def open(self, kind, train, context=4096, seed=0, stop_tokens=(), **options):
        options = DataOptions(train=train, **{"cache": str(self.cache), **options})
        return open_corpus(kind, options, self.tokenizer, context=context, seed=seed, stop_tokens=stop_tokens)

    def __call__(self, kind, train, **options):
        """Every training sample, in file order."""
        examples = self.open(kind, train, shuffle=False, **options).feed(10**6).next()
        return [self.marked(sample) for example in examples for sample in example.samples]

    def marked(self, sample):
        text, start = "", 0
        for end in range(1, len(sample.tokens) + 1):
            if end == len(sample.tokens) or sample.scored[end] != sample.scored[start]:
                part = self.tokenizer.decode(sample.tokens[start:end].tolist())
                text, start = text + (f"«{part}»" if sample.scored[start] else part), end
        return text.replace("<|im_start|>", "[").replace("<|im_end|>", "]").replace("<|endoftext|>", "¶")


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path / "cache")


@pytest.fixture(scope="module")
def shared_read(tmp_path_factory):
    """For property tests, which run many times within one fixture."""
    return Reader(tmp_path_factory.mktemp("cache"))
