name: Cluster

on:
  pull_request:
    paths: [deepspeed/launcher/**, deepspeed/_comm/**, deepspeed/_report/**, tests/cluster/**, docs/slurm.md]
  schedule:
    - cron: "43 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1"

jobs:
  # Real Slurm, MPIs, ssh and pdsh, on two hosts in the runner's namespaces.
  cluster:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends debootstrap debian-archive-keyring
      - run: sudo env "PATH=$PATH" make cluster
