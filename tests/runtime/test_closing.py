"""Closing a model or a context that is in use waits or raises, and never frees memory under its user."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from llamaroll import ClosedError, ConcurrentUseError


def test_a_native_model_closes_after_its_last_use(load):
    native = load("qwen35")._weights.native
    with ThreadPoolExecutor(1) as pool:
        with native.in_use():
            with pytest.raises(ConcurrentUseError, match="callback"):
                native.close()
            closing = pool.submit(native.close)
            assert not wait([closing], timeout=0.2).done
            with native.in_use():
                assert native.pointer
        closing.result(timeout=60)
    with pytest.raises(ClosedError), native.in_use():
        pass
