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
    env:
      DS_ACCELERATOR: cuda
    steps:
      - uses: actions/checkout@v4
      - run: nvidia-smi
      - run: make test
