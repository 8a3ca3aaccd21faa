name: GPU

# Not on pull requests: they would run a stranger's code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cuda:
    # Set this repository variable once a runner with the label `gpu` exists; until then the job would only queue.
    if: github.event_name == 'workflow_dispatch' || vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    name: ${{ matrix.count }} GPU
    strategy:
      fail-fast: false
      max-parallel: 1 # Runners on one machine would share its devices.
      matrix:
        include:
          - { count: 1, devices: "0" }
          - { count: 2, devices: "0,1" }
          - { count: 4, devices: "0,1,2,3" }
    env:
      CUDA_VISIBLE_DEVICES: ${{ matrix.devices }}
    steps:
      - uses: actions/checkout@v4
      - name: Fail if devices are missing, since the tests would only skip
        run: nvidia-smi && test "$(nvidia-smi --list-gpus | wc -l)" -ge ${{ matrix.count }}
      - run: make test-gpu
