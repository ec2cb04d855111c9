import pytest

from graphq import GraphqError, QConfig
from graphq.quant.config_file import read_qconfig

TEXT = """\
"" = true
head = false

[encoder]
activation_observer = "mse"

[encoder.0.fc1]
weight_symmetric = false

["*.fc2"]
"""


def read(tmp_path, data):
    path = tmp_path / "layers.toml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_qconfig(path)


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n")])
def test_a_file_gives_the_mapping_that_python_would(tmp_path, text):
    assert read(tmp_path, text) == {
        "": QConfig(),
        "head": None,
        "encoder": QConfig(activation_observer="mse"),
        "encoder.0.fc1": QConfig(weight_symmetric=False),
        "*.fc2": QConfig(),
    }


def test_settings_at_the_top_are_the_roots(tmp_path):
    assert read(tmp_path, 'activation_granularity = "tensor"') == {"": QConfig.portable()}


def test_a_parent_that_only_holds_a_child_is_not_named(tmp_path):
    assert read(tmp_path, "a.b = true") == {"a.b": QConfig()}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "names no layer"),
        ("a = ", "line 1|end of document"),
        ('a = "false"', "neither a setting nor a layer"),
        ("[a]\nweight_symetric = false", "did you mean weight_symmetric"),
        ('[a]\nweight_symmetric = "false"', "layer 'a', weight_symmetric cannot be 'false'"),
        ('a.b = true\n"a.b" = false', "'a.b' twice"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(GraphqError, match=message):
        read(tmp_path, data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(GraphqError, match=r"absent\.toml"):
        read_qconfig(tmp_path / "absent.toml")
