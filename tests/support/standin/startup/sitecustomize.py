"""Installs the stand-in in each new process, such as a rank or a loader's worker."""

import os

if __name__ == "sitecustomize":  # pytest imports it under another name, when it looks for doctests.
    from tests.support import standin

    standin.install(os.environ["BALLAST_TEST_DEVICE"])
