import pytest

from quantkit import Error
from quantkit.runtime.options.rules import ALL_LAYERS
from quantkit.runtime.options.settings import Settings
from tests.placement.common import expert_devices, layout_of

# A file as version 1 was first released. It must go on meaning the same.
VERSION_1 = r"""# Two cards, and most experts in RAM.
version: 1
gpu-layers: all
tensor-split: [3, 1]
n-cpu-moe: 12
rules:
  - match: 'blk\.[12]\.ffn_.*_exps'
    device: cuda:1
  - match: token_embd
    device: cpu
"""


def wishes_of(tmp_path, content, **options):
    path = tmp_path / "règles.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    placement_options = Settings(placement=path, ram=1 << 30, **options).placement_options
    rules = [(rule.pattern.pattern.lower(), rule.device) for rule in placement_options.rules]
    return (
        placement_options.gpu_layers,
        placement_options.tensor_split,
        placement_options.cpu_moe_layers,
        rules,
    )


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1,
        VERSION_1.upper(),
        VERSION_1.encode("utf-16"),
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.replace("version: 1\n", "").replace("n-cpu-moe", "n_cpu_moe").replace("[3, 1]", "3,1"),
    ],
    ids=["plain", "capitals", "utf-16", "notepad", "loose"],
)
def test_version_1(tmp_path, content):
    rules = [(r"blk\.[12]\.ffn_.*_exps", "cuda:1"), ("token_embd", "cpu")]
    assert wishes_of(tmp_path, content) == (ALL_LAYERS, (3, 1), 12, rules)


def test_its_rules_place_a_model(tmp_path, ling):
    (tmp_path / "rules.yaml").write_text(VERSION_1)
    devices = expert_devices(layout_of(ling, 16, 16, placement=tmp_path / "rules.yaml"))
    assert list(devices.values()) == ["cuda:1"] * 2 + ["cpu"] * 9 + ["cuda:0"] * 4 + ["cuda:1"] * 4
    (tmp_path / "rules.yaml").write_text(VERSION_1.replace("token_embd", "embed_tokens"))
    with pytest.raises(Error, match=r"embed_tokens \(.*rules.yaml, line 9\) matches no tensor"):
        layout_of(ling, 16, 16, placement=tmp_path / "rules.yaml")


def test_options_outrank_it(tmp_path):
    options = {"gpu_layers": "auto", "tensor_split": "1,1", "n_cpu_moe": 0, "override_tensor": "output=CPU"}
    *values, rules = wishes_of(tmp_path, VERSION_1, **options)
    assert (values, rules[0], len(rules)) == ([None, (1, 1), 0], ("output", "cpu"), 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("version: 2\nnovelty: 1", "has version '2'.* newer quantkit"),
        ("- exps=CPU", "line 1 .*key: value"),
        ("ngl: 3", "line 1: there is no key 'ngl'"),
        ("cpu-moe: true\ncpu_moe: false", "line 2: cpu-moe appears twice"),
        ("cpu-moe: maybe", "true or false"),
        ("cpu-moe: true\nn-cpu-moe: 3", "Drop one"),
        ("n-cpu-moe: -3", "a number of layers"),
        ("gpu-layers:", "one value"),
        ("tensor-split: 3:1", "line 1: tensor-split is '3:1'"),
        ("rules: exps", "a list of rules"),
        ("rules:\n- match: exps", "line 2 .*both match and device"),
        ("rules:\n- match: [0-9]\n  device: cpu", "single quotes"),
        ('rules:\n- match: "blk\\.1"\n  device: cpu', "line 2, is not YAML"),
        ("rules:\n- match: exps\n  device: tpu", "line 2.* names the device 'tpu'"),
        ("rules: &a [*a]", "key: value"),
        ("- " * 5000, "is not YAML"),
        (b"GGUF\3\0\0\0", "is not YAML"),
        ('rules: "\\U00110000"', "is not YAML"),
        ('rules: "\\UFFFFFFFF"', "is not YAML"),
        ("rules: [{match: '(?a)(?u)w', device: cpu}]", "line 1.* is not a regular expression"),
    ],
    ids=range(21),
)
def test_mistakes_are_named(tmp_path, content, cause):
    with pytest.raises(Error, match=f"règles.yaml.*{cause}"):
        wishes_of(tmp_path, content)
