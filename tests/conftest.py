from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run the kernel tests on this back end only, or fail")
    parser.addoption("--emulator", type=Path, help="the folder of an emulated CUDA build, to run the kernel tests on")
