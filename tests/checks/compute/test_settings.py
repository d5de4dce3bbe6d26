import msgspec
import pytest

from agent.config.show import as_toml
from agent.engine.configuration import read_config
from checks.compute.settings import Settings

CPU = {"backend": "torch", "torch_device": "cpu"}


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"torch_device": "cpu"}, 'need backend = "torch"'),
        ({"backend": "torch", "cublas_library": "/lib/libcublas.so.12"}, "cublas_library needs"),
        ({"backend": "torch", "torch_device": "xpu"}, "needs ranks"),
        ({**CPU, "min_tflops": {"fp32": 1}}, "takes no floor"),
        ({**CPU, "matrix_size": 2048}, "at most 1024"),
        ({"min_tflops": {"fp8": 1}}, "fp8"),
        ({"matrix_size": 100}, "multiple of 16"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "may not set"),
    ],
)
def test_settings_that_could_not_be_honoured_are_refused(table, complaint):
    with pytest.raises(msgspec.ValidationError, match=complaint):
        msgspec.convert(table, Settings)


@pytest.mark.parametrize(
    ("text", "gates"),
    [
        ("", []),
        ("interval_seconds = 604800", []),
        ("enforce = true", ["prolog", "validate"]),
        ("required = true", ["prolog", "validate"]),
        ('[gates.validate]\nrun = ["compute"]', ["validate"]),
        ('[gates.prolog]\nchecks = ["compute"]', ["prolog"]),
    ],
)
def test_it_is_in_no_gate_unless_the_site_puts_it_there(node, text, gates):
    node.configure(f"[checks.compute]\n{text}")
    for _ in ("as written", "as config show writes it"):
        config = read_config(str(node.config))
        assert [name for name, gate in config.gates.items() if config.covered_by(gate)] == gates
        assert config.checks["compute"].enforce
        node.write(node.config, as_toml(config))
