"""`--share=2/4` runs the second of four fixed shares of the tests. No test is in two of them."""

import zlib


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", metavar="I/N", help="run one of N shares")


def pytest_collection_modifyitems(config, items):
    share, count = map(int, config.getoption("share").split("/"))
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == share - 1]
