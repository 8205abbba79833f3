"""With QUANTKIT_TEST_GPU=1 these tests use the first real GPU wherever they can, in place of the emulator."""

import os

ON_HARDWARE = os.environ.get("QUANTKIT_TEST_GPU") == "1"
