from contextlib import closing

from treadle.data.loader.feed import Feed, ShuffledCursor
from treadle.data.loader.prefetch import PrefetchingFeed
from treadle.data.sample import Example


def feed():
    cursor = ShuffledCursor([Example(number, ()) for number in range(7)], seed=0)
    return Feed([cursor], weights=[1], id_counts=[7], batch_size=3, ramp_steps=0)


def steps(source, count):
    return [([example.id for example in source.next()], source.epochs, source.state_dict()) for _ in range(count)]


def test_reading_ahead_moves_neither_the_batches_nor_the_saved_cursor():
    expected = steps(feed(), 8)
    with closing(PrefetchingFeed(feed())) as prefetching:
        assert steps(prefetching, 5) == expected[:5]
        prefetching.load_state_dict(expected[1][2])
        assert steps(prefetching, 6) == expected[2:]
