import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.loader.arrow_ops import take


@given(st.lists(st.lists(st.integers(0, 99), max_size=5), min_size=1), st.data())
def test_take_equals_arrows_own_for_every_type_and_slice(bags, data):
    def lists(kind):
        values = pa.array([-1, *(x for bag in bags for x in bag)], kind)[1:]
        return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, bags)]), values)

    columns = [*map(lists, (pa.int32(), pa.int64(), pa.float32())), np.arange(len(bags))]
    samples = pa.record_batch(columns, [*"abcd"])[data.draw(st.integers(0, len(bags) - 1)) :]
    order = np.array(data.draw(st.permutations(range(len(samples)))))
    taken = take(samples, order)
    taken.validate(full=True)
    assert taken.equals(samples.take(order))
