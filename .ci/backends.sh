# The steps for OpenCL, plug-ins, older CUDA bindings and the rehearsal of `gpu`. Sourced by `run`.

# on_top_of_tools NAME PACKAGE...: an environment with those packages too, which other steps do not see.
on_top_of_tools() {
  local env=$work/$1 packages='import site; print(site.getsitepackages()[0])'
  shift
  rm -rf "$env"
  python3 -m venv --without-pip "$env"
  "$python" -c "$packages" >"$("$env/bin/python" -c "$packages")/tools.pth"
  "$env/bin/python" -m pip install -q "$@"
}

# The suite includes conformance, as it does on cpu and CUDA. Ranks and copies to CUDA run in `tools`
# itself, the only place where MPI's launcher and NVRTC are found.
opencl() {
  debian pocl-opencl-icd
  on_top_of_tools opencl "$(echo "$work"/dist/*.whl)[opencl]"
  "$work/opencl/bin/python" -m pytest --device opencl:0 -k opencl
  PYTHONPATH=$(echo "$work"/opencl/lib/*/site-packages)
  export PYTHONPATH
  "$python" -m pytest --device opencl:0 --ranks "tests/test_distributed.py::test_every_operation_over_mpi[opencl:0-2]"
  "$cudasim" "$python" -m pytest --device opencl:0 tests/test_opencl.py -k every_other_device
}

# The porting guide's backend, as a package of its own. -P keeps the checkout off the path.
plugin() {
  on_top_of_tools plugin ./docs/examples/toy-backend
  "$work/plugin/bin/python" -P -m devaddr info | grep '^toy:1 '
  "$work/plugin/bin/python" -P -m devaddr conformance toy:0
}

# These bindings say that every pointer is on the first GPU. The newest cuda.core refuses them, so it is older too.
older_bindings() {
  local two_gpus="second_gpu or on_its_device or every_pair_of_devices or all_places or leave_their_pools"
  [[ -d $work/bindings ]] ||
    "$python" -m pip install -q --no-deps --target "$work/bindings" cuda-bindings==13.3.1 cuda-core==1.0.1
  export PYTHONPATH=$work/bindings
  "$python" -c 'from cuda import bindings, core; assert (bindings.__version__, core.__version__) == ("13.3.1", "1.0.1")'
  "$cudasim" "$python" -m pytest --device cuda:0 tests/test_{cuda_core,cuda_driver,ownership,ordering,async}.py -k "$two_gpus"
}

# The machine instructions of the CUDA kernels, against what an H100 can issue.
issue_slots() {
  "$python" -m pip install -q nvidia-cuda-nvdisasm
  "$cudasim" "$python" .ci/issue_slots.py
}

# A sample of each step of .ci/gpu. Nothing may be skipped but what needs a real GPU, or is too long for a sample.
gpu_rehearsal() {
  local own=$work/gpu-rehearsal
  rm -rf "$own"
  "$cudasim" "$python" .ci/gpu --short --work "$own" --wheel "$work"/dist/*.whl
  [[ -z $(grep '| skipped |' "$own/report.md" | grep -v -e 'needs a real GPU' -e 'too long for --short') ]]
}
