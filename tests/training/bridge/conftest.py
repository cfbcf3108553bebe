import pytest


def pytest_generate_tests(metafunc):
    """Run each test that takes `device` on the CPU, and on a GPU if there is one."""
    if "device" in metafunc.fixturenames:
        torch = pytest.importorskip("torch")
        torch.backends.cudnn.allow_tf32 = False
        metafunc.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
