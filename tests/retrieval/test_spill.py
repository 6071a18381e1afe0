import multiprocessing
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from st_hardneg.corpus.spill import SpillArray


@given(st.lists(st.lists(st.integers(0, 2**16 - 1), max_size=9), max_size=6), st.integers(0, 60), st.integers(0, 6))
def test_values_survive_spilling_and_pickling(chunks, max_memory_bytes, pickle_index):
    array, expected = SpillArray(np.uint16, max_memory_bytes), []
    for index, chunk in enumerate(chunks):
        array = pickle.loads(pickle.dumps(array)) if index == pickle_index else array
        offset = array.append(np.array(chunk))
        assert offset == len(expected)
        assert not chunk or array.read(offset, (1, len(chunk))).tolist() == [chunk]
        expected += chunk
    assert array.read().tolist() == expected


def send_contents(array, connection):
    connection.send((array.read().tolist(), array.is_writable))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("max_memory_bytes", [0, 2**20])
def test_forked_worker_reads_values_and_never_writes_shared_file(max_memory_bytes):
    array, context = SpillArray(np.uint16, max_memory_bytes), multiprocessing.get_context("fork")
    array.append(np.arange(5))
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=send_contents, args=(array, sender))
    worker.start()
    sender.close()
    assert receiver.recv() == ([0, 1, 2, 3, 4], max_memory_bytes > 0)
    worker.join()
