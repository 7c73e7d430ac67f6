"""`pytest --fake-cuda` puts this directory on PYTHONPATH, so that the processes that tests start get the fake too."""

import os

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import fake_driver

    fake_driver.install()
