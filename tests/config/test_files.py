"""Config files as people save them."""

import base64
import json
import math

import pytest

from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError, parse_config

CONFIG = {
    "train_batch_size": 16,
    "steps_per_print": math.inf,
    "gradient_clipping": 0.25,
    "tensorboard": {"output_path": "a#b//c/*d,}"},
    "optimizer": {"type": "Adam", "params": {"lr": 0.001, "betas": [0.9, 0.95]}},
    "zero_optimization": {"stage": 3},
}
TEXT = json.dumps(CONFIG, indent=2)
HJSON = """
train_batch_size: 16
steps_per_print: Infinity
gradient_clipping: 0.25  # a remark
tensorboard: {output_path: "a#b//c/*d,}"}
optimizer: {
  type: Adam
  params: {lr: 1e-3, betas: [0.9, 0.95]}
}
zero_optimization: {stage: 3}
"""
FORMS = {
    "plain": TEXT.encode(),
    "comments": TEXT.replace("{\n", '{ // "one\n # two\n /* three\n */\n').encode(),
    "trailing commas": (json.dumps(CONFIG)[:-2] + ",},}").encode(),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "windows": ("// caf\xe9\n" + TEXT).replace("\n", "\r\n").encode("cp1252"),
    "carriage returns": ("# a\n" + TEXT).replace("\n", "\r").encode(),
    "no-break spaces before numbers": TEXT.replace(": 16", ":\xa016").replace(": 3", ": \xa03").encode(),
    "quoted numbers": json.dumps(json.loads(TEXT, parse_int=str, parse_float=str, parse_constant=str)).encode(),
    "repeated remarks": TEXT.replace("{", '{"_note": 1, "_note": 2,', 1).encode(),
    "hjson": HJSON.encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_config(form, tmp_path):
    path = tmp_path / "ds config.json"
    path.write_bytes(FORMS[form])
    for source in (path, str(path), base64.urlsafe_b64encode(FORMS["plain"]).decode()):
        assert parse_config(source).model_dump() == parse_config(CONFIG).model_dump()


def test_python_spellings_keep_their_meaning(tmp_path):
    text = '{"optimizer": {"type": "Adam", "params": {\n"adam_w_mode": False, # L2\n"lr": .5,\n}}}'
    (tmp_path / "pasted.json").write_text(text)
    assert parse_config(tmp_path / "pasted.json").optimizer.params == {"adam_w_mode": False, "lr": 0.5}


@pytest.mark.parametrize("form", ['{"_a": [0.0, 1, 1e3],}', "_a: [0.0, 1, 1e3] # a remark"])
def test_a_whole_float_stays_a_float(form, tmp_path):
    """torch's Adam refuses the integer 0 as a beta."""
    (tmp_path / "floats.json").write_text(form)
    assert repr(parse_config(tmp_path / "floats.json").raw["_a"]) == "[0.0, 1, 1000.0]"


FAULTS = {
    "is empty": b" // nothing\n",
    "duplicate key: zero_optimization.stage": b'{"zero_optimization": {"stage": 1, "stage": 2}}',
    "duplicate key: fp16": b"fp16: {}\nfp16: {}",
    "line 2, column 9": b'// a\n{"a": 1 "b": 2}',
    "line 3, column 7": b'{\n"a": 1,\n"b": [}\n}',
    "line 1, column 9": b'{"a": 1 /',
    "line 2, column 2": b"a: {\n ]",
    "line 2, column 6": b'{ // a\n"a": bf16, "b": {\n"c": 1}}\n',
    "line 1, column 11": b'{"a": "b, \n"c": 1}',
    "ends inside a comment": b'{"a": 1 /* }',
    "too many digits": b'{"a": ' + b"1" * 5000 + b"}",
    "one object": b"[1, 2]",
    "larger than 1 MB": b"{}" + b" " * 2**20,
    "deeper than 50": b'{"_a":' * 51 + b"1" + b"}" * 51,
    "nested deeper": b"[" * 500_000,
    "not valid utf-16": TEXT.encode("utf-16")[:-1],
    "gradient_clipping: must be a number": b'{"gradient_clipping": NaN, /* ? */}',
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_bad_file_is_named_with_its_fault(words, tmp_path):
    path = tmp_path / "bad.json"
    path.write_bytes(FAULTS[words])
    with pytest.raises(DeepSpeedConfigError, match=words) as caught:
        parse_config(path)
    assert str(path) in str(caught.value)


def test_fifty_levels_are_allowed(tmp_path):
    (tmp_path / "deep.json").write_text('{"_a":' * 50 + "1" + "}" * 50)
    assert "_a" in parse_config(tmp_path / "deep.json").raw


@pytest.mark.parametrize(
    "source, words",
    [("no_such.json", "no_such.json.*No such file"), ("conf", "No such file"), (".", "directory"), (None, "NoneType")],
)
def test_what_is_no_config(source, words):
    with pytest.raises(DeepSpeedConfigError, match=words):
        parse_config(source)


def test_a_parsed_config_is_not_read_or_changed_again(tmp_path):
    path = tmp_path / "once.json"
    path.write_text(TEXT)
    parsed = parse_config(path)
    path.unlink()
    assert parse_config(parsed) is parsed
    config = DeepSpeedConfig(parsed, world_size=2)
    assert config.model_dump() == DeepSpeedConfig(CONFIG, world_size=2).model_dump()
    assert config.raw is parsed.raw and parsed.train_micro_batch_size_per_gpu is None
