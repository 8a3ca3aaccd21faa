"""tools/drift, on two small packages whose differences are known, and on upstream."""

import json
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pydantic
import pytest

ROOT = Path(__file__).parents[1]
PEER = ROOT / ".venv-peer/bin/python"

UPSTREAM = {
    "__init__.py": """
        from os.path import join
        from .engine import Engine, PipeEngine, initialize
        from .config import DeepSpeedConfig, DeepSpeedInferenceConfig
        from .runtime import zero
        __version__ = "2.0"
        """,
    "engine.py": """
        import enum
        from json import dumps
        from .relay import relayed
        PORT, SIZE, _HIDDEN = 29500, 5e8, 1
        def timed(function):
            def wrapper(*args, **kwargs): return function(*args, **kwargs)
            return wrapper
        def initialize(model, config=None, mpu=None, port=1, *, mesh=None, **more): ...
        def added(): ...
        def _private(): ...
        class Stage(enum.Enum):
            off, full = 0, 3
        class Engine(dict):
            def __init__(self, model, dtype="fp16"): self.steps, self.samples, self._own = 0, 0, 0
            @timed
            def backward(self, loss, retain=False): ...
            def rate(self): ...
            def save(self): ...
            def clear(self): ...
            @staticmethod
            def make(size): ...
        class PipeEngine(Engine):
            def train_batch(self): ...
        """,
    "relay.py": "def relayed(size=1): ...",
    "optional.py": "import a_package_that_is_not_installed",
    "runtime/zero.py": "",
    "tuner/__init__.py": "raise SystemExit('a module that only upstream has must not be imported')",
    "tuner/search.py": "",
    "config.py": """
        from pydantic import BaseModel, Field
        class Offload(BaseModel, extra="forbid"):
            device: str = "none"
            ratio: float = 1.0
        class Zero(BaseModel, extra="forbid"):
            stage: int = 0
            bucket: int = Field(5e8, alias="stage3_bucket")
            offload: Offload | None = None
        class DeepSpeedInferenceConfig(BaseModel):
            tokens: int = 1024
        class DeepSpeedConfig:
            def __init__(self, config):
                self._values = config["train_batch_size"], config.get("clipping", 1.0), config.get("fresh", 0)
                self._zero = Zero(**config.get("zero", {}))
                if "aio" in config:
                    self._aio = config["aio"].get("threads", 1), config["aio"].get("depth", 8)
                self.pipeline = {"stages": 1, "seed": 0} | config.get("pipeline", {})
        """,
    "launcher/runner.py": """
        if __name__ == "__main__":
            import argparse
            parser = argparse.ArgumentParser()
            parser.add_argument("-H", "--hostfile", default="/job")
            parser.add_argument("--port", default=29500)
            parser.add_argument("--level", choices=["info", "trace"])
            parser.add_argument("--elastic")
            parser.parse_args()
            raise SystemExit("the launcher must not run")
        """,
}
OURS = {
    "__init__.py": """
        from .engine import Engine, PipeEngine, initialize
        from .config import DeepSpeedConfig, DeepSpeedInferenceConfig
        __version__ = "1.0+own.2"
        """,
    "engine.py": """
        import enum
        PORT, SIZE = 1234, 500_000_000
        def timed(function): ...
        def initialize(model, mpu=None, config=None, port=2, *, seed, extra=0): ...
        def only_ours(): ...
        class Stage(enum.Enum):
            off = 0
        class Engine(dict):
            def __init__(self, model, dtype): self.steps = 0
            def backward(self, loss): ...
            @property
            def rate(self): ...
            @classmethod
            def make(cls, size): ...
        class PipeEngine(Engine): ...
        """,
    "relay.py": """
        def __getattr__(name):
            if name != "relayed": raise AttributeError(name)
            return lambda size=2: None
        """,
    "optional.py": "",
    "runtime/zero.py": "",
    "config.py": """
        from pydantic import BaseModel, create_model
        Offload = create_model("Offload", device=(str, "cpu"))
        Zero = create_model("Zero", stage=(int, 0), bucket=(int, 500_000_000), offload=(Offload, None))
        Aio = create_model("Aio", threads=(int, 4))
        Pipeline = create_model("Pipeline", stages=(int, 1))
        class DeepSpeedInferenceConfig(BaseModel):
            tokens: int = 512
        class DeepSpeedConfig(BaseModel):
            clipping: float = 0.0
            zero: Zero
            aio: Aio
            pipeline: Pipeline
            def __init__(self, config): ...
        """,
    "launcher/runner.py": """
        if __name__ == "__main__":
            import argparse
            parser = argparse.ArgumentParser()
            parser.add_argument("--hostfile", default="/job")
            parser.add_argument("--port", default=1234)
            parser.add_argument("--level", choices=["info"])
            parser.parse_args()
        """,
}
EXPECTED = {
    "deepspeed": """tuner zero optional/import relay.relayed(size)=1 engine.PORT=29500 engine.added engine.Stage.full
        initialize(config)@1 initialize(mpu)@2 initialize(port)=1 initialize(mesh) initialize(kwargs) initialize(seed)!
        Engine(dtype)=fp16 Engine.backward(retain) Engine.rate/function Engine.save Engine.samples
        PipeEngine.train_batch""",
    "config": """clipping=1 fresh aio.threads=1 aio.depth pipeline.seed zero.stage3_bucket zero.offload.device=none
        zero.offload.ratio""",
    "inference_config": "tokens=1024",
    "flags.deepspeed": "-H --port=29500 --level.trace --elastic",
    "commands": "ds_io",
}
ALL = {f"{prefix}.{word}" for prefix, words in EXPECTED.items() for word in words.split()}


def write_package(folder, files):
    for name, text in files.items():
        path = folder / "deepspeed" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return folder


def environment(folder, files, *paths):
    """A virtual environment with this package in it, which borrows our pydantic. Returns its Python and its site."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (site / "borrowed.pth").write_text("\n".join(map(str, [*paths, Path(pydantic.__file__).parents[1]])))
    return folder / "bin/python", write_package(site, files)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return write_package(tmp_path_factory.mktemp("ours"), OURS)


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    python, site = environment(tmp_path_factory.mktemp("upstream"), UPSTREAM)
    (metadata := site / "deepspeed-2.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: deepspeed\nVersion: 2.0\n")
    (metadata / "RECORD").write_text("../../../bin/ds_io,,\n")
    python.with_name("ds_io").touch()
    return python


def compare(*arguments, cwd=ROOT):
    command = [sys.executable, ROOT / "tools/drift/compare.py", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def drift(checkout, tmp_path):
    def run(python, record=""):
        (tmp_path / "record.txt").write_text(record)
        return compare(python, "--checkout", checkout, "--record", tmp_path / "record.txt", cwd=checkout)

    return run


def listed(done, kind):
    return sorted(line.split()[1] for line in done.stdout.splitlines() if line.startswith(kind))


def test_each_difference_is_listed_once_and_nothing_else(drift, upstream):
    done = drift(upstream)
    assert (done.returncode, listed(done, "drift")) == (1, sorted(ALL)), done.stderr
    assert "Upstream 2.0" in done.stdout and "deepspeed.initialize(port)=1  2 here" in done.stdout


def test_recorded_differences_pass_and_stale_entries_are_named(drift, upstream):
    rest = "".join(f"    {prefix}: {words}\n" for prefix, words in EXPECTED.items() if prefix != "config")
    done = drift(upstream, f"[missing]\nNot there.\n    config: *\n\n[deliberate]\nMeant.\n{rest}    deepspeed: gone\n")
    assert (done.returncode, listed(done, "drift"), listed(done, "stale")) == (0, [], ["deepspeed.gone"])
    assert f"0 not recorded, 8 recorded as missing, {len(ALL) - 8} as deliberate" in done.stdout


def test_an_entry_hides_only_what_it_spells(drift, upstream):
    done = drift(upstream, "[deliberate]\nMeant.\n    deepspeed: tuner Engine initialize(port)=7 initialize(m*\n")
    hidden = {"deepspeed.tuner", "deepspeed.initialize(mpu)@2", "deepspeed.initialize(mesh)"}
    assert (done.returncode, listed(done, "drift")) == (1, sorted(ALL - hidden))
    assert listed(done, "stale") == ["deepspeed.Engine", "deepspeed.initialize(port)=7"]


@pytest.mark.parametrize(
    "record, error",
    [
        ("Meant.\n    a: b", ":2: b needs a part"),
        ("[missing]\nMeant.\n    a: b\n\n    a: c", ":5: c needs a reason"),
        ("[missing]\nMeant.\n    b", ":3: b needs a 'prefix:'"),
    ],
)
def test_a_bad_record_is_an_error(drift, upstream, record, error):
    done = drift(upstream, record)
    assert done.returncode == 2 and error in done.stderr


def test_it_compares_only_with_upstream(drift, checkout, tmp_path):
    older = OURS | {"__init__.py": OURS["__init__.py"].replace("1.0+own.2", "0.9+own.1")}
    for python, error in [
        (environment(tmp_path / "linked", {}, checkout)[0], "and not upstream"),
        (environment(tmp_path / "copied", older)[0], "and not upstream"),
        (environment(tmp_path / "broken", {"__init__.py": "import absent"})[0], "No module named 'absent'"),
        (tmp_path / "nowhere/python", "nowhere/python"),
    ]:
        done = drift(python)
        assert done.returncode == 2 and error in done.stderr


@pytest.mark.peer
@pytest.mark.skipif(not PEER.exists(), reason="upstream is not in .venv-peer")
def test_every_difference_from_the_peer_is_recorded():
    done = compare(PEER)
    assert done.returncode == 0 and done.stdout.startswith("Upstream 0.20.3 "), done.stdout + done.stderr


@pytest.mark.peer
@pytest.mark.skipif(not PEER.exists(), reason="upstream is not in .venv-peer")
def test_the_peers_keys_are_found_however_it_reads_them(tmp_path):
    (tmp_path / "other.json").write_text('{"modules": []}')
    command = [PEER, "-I", ROOT / "tools/drift/surface.py", "surface.json", "--other", "other.json"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    settings = json.loads((tmp_path / "surface.json").read_text())["settings"]
    expected = {
        "gradient_clipping": "1",
        "aio.queue_depth": "8",
        "activation_checkpointing.cpu_checkpointing": "False",
        "bf16.enabled": "False",
        "fp16.loss_scale_window": "1000",
        "comms_logger.prof_all": "True",
        "flops_profiler.profile_step": "1",
        "hybrid_engine.max_out_tokens": "512",
        "pipeline.stages": "auto",
        "tensor_parallel.autotp_size": "0",
        "timers.throughput.enabled": "True",
        "wandb.project": "deepspeed",
        "zero_optimization.offload_param.buffer_count": "5",
    }
    assert {key: settings.get(f"config.{key}") for key in expected} == expected
