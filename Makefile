PYTHON ?= python3
PYTEST_ARGS ?=
JOBS ?= 2
BENCH_ARGS ?=
ONLY ?=

PACKAGE := setup.py deepspeed/_version.py requirements/requirements.txt requirements/torch.txt

.PHONY: cluster demo docs quick test test-gpu lint peer bench frameworks drift upstream-reports

demo: .venv-demo/.installed
	.venv-demo/bin/deepspeed --num_gpus 2 examples/train.py

test: .venv/.installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python -m pytest -n $(JOBS) $(PYTEST_ARGS)

# A few tests of every area, in two minutes at most on two cores.
quick:
	$(MAKE) test PYTEST_ARGS="@tests/quick.txt $(PYTEST_ARGS)"

# On the GPUs in CUDA_VISIBLE_DEVICES. Each test gets a process of its own, since CUDA does not survive a fork.
test-gpu: .venv/.installed
	DS_ACCELERATOR=cuda $(MAKE) test PYTEST_ARGS="--forked $(PYTEST_ARGS)"

# Real Slurm, MPIs, ssh and pdsh on two hosts in namespaces. Needs root, iproute2, debootstrap and micromamba.
cluster: .venv/.installed
	tests/cluster/install.sh .cluster
	.venv/bin/python -m pytest tests/cluster $(PYTEST_ARGS)

lint: .venv/.installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

# The manual as a site. Any warning fails it, such as a broken link or anchor.
docs: .venv/.docs-installed
	rm -rf output/docs
	.venv/bin/python -m sphinx --quiet --fail-on-warning --conf-dir docs . output/docs
	@echo "Open output/docs/index.html"

peer: .venv-peer/.installed

bench: .venv/.installed .venv-peer/.installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python benchmarks/run.py $(BENCH_ARGS)

# Trains with real frameworks, here and on upstream. ONLY="openrlhf stage3" picks the jobs that have those words.
frameworks: .venv/.installed .venv-peer/.installed
	.venv/bin/python tools/frameworks/run.py $(ONLY)

# Where the newest release of upstream differs from this package, apart from what tools/drift/differences.txt records.
drift: .venv/.installed .venv-drift/.installed
	.venv-drift/bin/python -I -m pip install --no-build-isolation --upgrade deepspeed
	.venv/bin/python tools/drift/compare.py .venv-drift/bin/python

upstream-reports: .venv/.installed .venv-peer/.installed
	.venv/bin/python docs/upstream/run.py

define environment
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -r requirements/torch.txt
endef

.venv-demo/.installed: $(PACKAGE)
	$(environment)
	$(@D)/bin/python -m pip install -e .
	touch $@

.venv/.installed: $(PACKAGE) requirements/requirements-dev.txt
	$(environment)
	$(@D)/bin/python -m pip install -r requirements/requirements-dev.txt -e .
	touch $@

.venv/.docs-installed: .venv/.installed requirements/requirements-docs.txt
	$(@D)/bin/python -m pip install -r requirements/requirements-docs.txt
	touch $@

# Upstream DeepSpeed, which the tests and benchmarks compare with. -I keeps pip from seeing this checkout.
.venv-peer/.installed: requirements/torch.txt
	$(environment)
	$(@D)/bin/python -m pip install safetensors setuptools wheel
	$(@D)/bin/python -I -m pip install --no-build-isolation deepspeed==0.20.3
	touch $@

# All that upstream needs to build. `make drift` upgrades upstream itself on every run.
.venv-drift/.installed: requirements/torch.txt
	$(environment)
	$(@D)/bin/python -m pip install safetensors setuptools wheel
	touch $@
