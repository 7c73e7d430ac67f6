# The main job and each command, as a user runs them. Run in an empty directory, with an installed devaddr on the PATH.

python - <<'END'
import numpy as np
from devaddr import DeviceAddress

batch = np.random.default_rng(0).random((2, 3, 8, 8))
addr = DeviceAddress(batch.shape, "float16", "NC1HWC0")
addr.sync_host_to_device(batch)
task = addr.async_device_to_host(dtype="float32")
addr.offload("file")
np.testing.assert_array_equal(task.wait(), batch.astype("float16"))
addr.dump("packed")
np.save("wrong.npy", batch + 1)
END

devaddr --version
python -m devaddr demo
devaddr info
devaddr formats FRACTAL_NZ --shape 20,20 --dtype int8 >/dev/null
devaddr convert packed.npy model.safetensors --format FRACTAL_Z --dtype float32
devaddr convert model.safetensors back.npy
devaddr inspect model.safetensors
devaddr diff back.npy packed.npy
devaddr diff back.npy wrong.npy --html report.html && exit 1 || test $? = 1
test -s report.html
devaddr conformance cpu
devaddr bench engine --case small_5hd
