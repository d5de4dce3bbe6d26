"""What NVML says about one GPU, as plain data. None means that the query was not answered."""

from enum import IntEnum

from msgspec import Struct, field

from checks import Outcome

INIT_STEP = "nvmlInit"


class Return(IntEnum):
    """The values of `nvmlReturn_t` that change a verdict."""

    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_POWER = 8
    DRIVER_NOT_LOADED = 9
    IRQ_ISSUE = 11
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    LIB_RM_VERSION_MISMATCH = 18
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    UNKNOWN = 999


class Failure(Struct, frozen=True):
    """An NVML error other than "this GPU or driver lacks the query"."""

    code: int
    text: str


class Hbm(Struct, omit_defaults=True):
    ecc_enabled: bool | None = None
    corrected: int | None = None  # since the driver loaded or the GPU was reset
    uncorrected: int | None = None
    uncorrected_lifetime: int | None = None
    remapped_correctable: int | None = None
    remapped_uncorrectable: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    banks: dict[str, int] | None = None  # by spare rows left: max, high, partial, low, none
    sram_threshold_exceeded: bool | None = None
    channel_repair_pending: bool | None = None
    tpc_repair_pending: bool | None = None
    unrepairable: bool | None = None
    retired_single_bit: int | None = None
    retired_double_bit: int | None = None
    retirement_pending: bool | None = None
    ecc_on_by_default: bool | None = None


class Fabric(Struct, frozen=True):
    state: int  # 1 not started, 2 in progress, 3 completed
    status: int = 0  # an NVML return code, once completed
    cluster: str = ""  # the cluster's UUID in hex; empty unless NVLink spans nodes
    clique: int = 0
    health_mask: int = 0
    health_summary: int = 0

    @property
    def completed(self) -> bool:
        return self.state == 3

    @property
    def registered(self) -> bool:
        return self.completed and self.status == 0


class Board(Struct, frozen=True):
    """What the host, rather than NVML, says of the board that a GPU is on."""

    switches: bool = False  # NVSwitches that this host manages
    manager_running: bool | None = None  # None where the processes that can be seen do not tell


class Identity(Struct, frozen=True, omit_defaults=True):
    """Enough to find a GPU in the chassis and name it in a ticket."""

    address: str
    index: int | None = None
    uuid: str | None = None
    serial: str | None = None

    @property
    def particulars(self) -> str:
        """What is known besides the address, in brackets after a space; or nothing."""
        known = [
            f"{label}{value}"
            for label, value in (("index ", self.index), ("", self.uuid), ("serial ", self.serial))
            if value is not None
        ]
        return f" ({', '.join(known)})" if known else ""

    def describe(self, what: str) -> str:
        """A finding's detail. The long part comes last, since a drain reason is cut short."""
        return f"GPU {self.address} {what}{self.particulars}"


class Gpu(Struct, omit_defaults=True):
    address: str
    uptime: float  # taken before any query of this GPU, so no reading is older
    failures: dict[str, Failure] = {}  # by query; after "init" or "handle" nothing else was asked
    driver_version: str | None = None
    index: int | None = None
    uuid: str | None = None
    serial: str | None = None
    name: str | None = None
    mig: bool | None = None
    recovery_action: int | None = None
    pids: list[int] | None = None  # of compute processes
    clock_events: int | None = None
    temperature: int | None = None
    memory_temperature: int | None = None
    max_temperature: int | None = None
    max_memory_temperature: int | None = None
    slowdown_temperature: int | None = None
    pcie_width: int | None = None
    pcie_generation: int | None = None
    pcie_replays: int | None = None
    c2c: bool | None = None
    hbm: Hbm = field(default_factory=Hbm)
    links: dict[int, bool] | None = None  # whether each NVLink can carry traffic
    fabric: Fabric | None = None
    max_pcie_width: int | None = None  # the most that this GPU can reach in this system
    max_pcie_generation: int | None = None
    power_limit_milliwatts: int | None = None  # the enforced one: the lowest of all that are set
    utilization_percent: int | None = None  # not offered in MIG mode
    performance_state: int | None = None  # 0 is the fastest, 15 the slowest
    # From Ada on, the degrees left below the highest operating temperature (T.Limit), and where slowdown starts.
    temperature_margin: int | None = None
    slowdown_margin: int | None = None
    slowed_nanoseconds: dict[str, int] = {}  # by cause, since the driver loaded
    linked_to: str | None = None  # "gpu" or "switch", at the far end of its first link that is up
    board: Board | None = None  # added by the nvlink check

    @property
    def busy(self) -> bool:
        """Whether it is known to be running kernels. An idle GPU may lower its PCIe speed."""
        return bool(self.utilization_percent)

    @property
    def opened(self) -> bool:
        return not self.failures.keys() & {"init", "handle"}

    @property
    def identity(self) -> Identity:
        return Identity(self.address, self.index, self.uuid, self.serial)


Gpus = dict[str, Outcome[Gpu]]
