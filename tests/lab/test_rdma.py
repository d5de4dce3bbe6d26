from tests.node import eventually


def test_a_soft_roce_port_fails_recovers_flaps_and_is_missed(guest, guest_agent):
    guest_agent.configure("[checks.rdma]\ninterval_seconds = 1\nflap_count = 3")

    def gate_says(text):
        eventually(lambda: guest_agent.gate().startswith(text), 60)

    with guest.roce_port() as link:
        guest_agent.serve()
        gate_says("ADMIT")
        guest.run("mv /dev/infiniband/uverbs0 /dev/infiniband/away")
        gate_says("DENY RDMA_LINK[CANNOT_OPEN]: mlx5_0:1 is active, but")
        guest.run("mv /dev/infiniband/away /dev/infiniband/uverbs0")
        gate_says("ADMIT")
        for change, then in (
            ("down", "ADMIT"),
            ("carrier off", "ADMIT"),
            ("down", "DENY RDMA_LINK[FLAPPING]"),
        ):
            guest.run(f"ip link set {link} {change}")
            gate_says("DENY RDMA_LINK[DOWN]: mlx5_0:1 is DOWN")
            guest.run(f"ip link set {link} up carrier on")
            gate_says(then)
        assert "lost its link 3 times" in guest_agent.gate()

        assert guest_agent.healthctl("clear", "rdma", "--why", "new cable").returncode == 0
        gate_says("ADMIT")
    gate_says("DENY RDMA_LINK[MISSING]: mlx5_0:1 was active before, and is gone")
