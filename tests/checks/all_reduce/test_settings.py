import msgspec
import pytest

from checks.all_reduce.environment import rank_environment
from checks.all_reduce.settings import Settings


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        *(
            ({"env": {name: "1"}}, f"may not set {name}")
            for name in (
                "RANK",
                "LOCAL_RANK",
                "WORLD_SIZE",
                "MASTER_ADDR",
                "NCCL_COMM_ID",
                "NCCL_SOCKET_IFNAME",
            )
        ),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "may not set"),
        ({"env": {"A=B": "1"}}, "not a valid"),
        ({"torch_backend": "gloo"}, 'need backend = "torch"'),
        ({"backend": "torch", "nccl_library": "/lib/libnccl.so.2"}, "nccl_library needs"),
        ({"backend": "torch", "torch_backend": "gloo", "transport": "mnnvl"}, "needs NCCL"),
        ({"backend": "torch", "torch_backend": "xccl"}, "needs ranks"),
        ({"transport": "ib_loopback", "env": {"NCCL_NVLS_ENABLE": 1}}, "without using the NICs"),
        ({"transport": "ib_loopback", "env": {"NCCL_NET": "Socket"}}, "without using the NICs"),
        ({"message_mib": 0}, "message_mib"),
    ],
)
def test_settings_that_could_not_be_honoured_are_refused(table, complaint):
    with pytest.raises(msgspec.ValidationError, match=complaint):
        msgspec.convert(table, Settings)


def test_a_jobs_variables_do_not_reach_the_ranks():
    job = dict.fromkeys(
        ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "NCCL_COMM_ID"), "7"
    ) | {"NCCL_P2P_DISABLE": "1", "TORCH_NCCL_BLOCKING_WAIT": "1", "GLOO_SOCKET_IFNAME": "ib0"}
    plain = {"LD_LIBRARY_PATH": "/opt/nccl/lib"}
    environment = rank_environment(plain | job, Settings())
    assert environment == rank_environment(plain, Settings())
    assert (plain | {"NCCL_SOCKET_IFNAME": "lo"}).items() <= environment.items()


def test_ib_loopback_leaves_no_path_but_the_nics_and_takes_the_sites_tuning():
    settings = Settings(transport="ib_loopback", env={"NCCL_IB_GID_INDEX": 3})
    expected = {
        "NCCL_NET": "IB",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_IB_GID_INDEX": "3",
    }
    assert expected.items() <= rank_environment({}, settings).items()
